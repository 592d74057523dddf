"""Pretrained models and inputs of their kind, shared by the profiler's benchmarks."""

import torch
import transformers
from torch.nn import functional

NAMES = {
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "flan-t5-small": ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
OTHERS = {"smollm2-base": ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM")}  # only where they are named
TEXTS = (
    "The ferry left the harbour an hour late, and by the time it reached the island the last bus had gone. We walked "
    "the four miles to the hostel in the dark, arguing about whose idea the trip had been.",
    "To make the dough, rub the butter into the flour until it looks like breadcrumbs, then add two spoons of cold "
    "water. Rest it for thirty minutes before rolling, or it will shrink in the oven.",
    "Shares in the company fell by nine percent on Monday after it warned that profits would miss forecasts. Its "
    "chief executive blamed the price of copper and a strike at the main port.",
    "A glacier moves because ice under pressure behaves like a very thick liquid. Where meltwater reaches the rock "
    "below, the whole mass can also slide, sometimes by several metres in a day.",
    "The tenant shall keep the premises in good repair, and shall not make any alteration without the written consent "
    "of the landlord, which is not to be unreasonably withheld or delayed.",
    "She opened the letter at the kitchen table and read it twice. Then she folded it, put it behind the clock with "
    "the others, and went out to see whether the hens had laid.",
    "If the build fails after an upgrade, delete the cache folder and run the installer again. Most errors of this "
    "kind come from old files that were compiled for another version of the library.",
    "The visitors scored twice in the first ten minutes, but the home side drew level before the break and won with a "
    "header in injury time, their first victory since the end of September.",
)


def load(name):
    repository, kind = (NAMES | OTHERS)[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    model.config.use_cache = False
    return model.eval()


def batch(name, number):
    """The keyword arguments of one call. Each number from 0 to 7 gives other inputs."""
    if name == "resnet-50":
        generator = torch.Generator().manual_seed(number)
        noise = (torch.randn(1, 3, size, size, generator=generator) / size**0.5 for size in (4, 14, 56))
        return {"pixel_values": 2 * sum(functional.interpolate(each, 224, mode="bicubic") for each in noise)}
    ids = tokens(name, TEXTS[number])
    if name == "flan-t5-small":
        return {"input_ids": ids, "decoder_input_ids": functional.pad(ids[:, :16], (1, 0))}
    return {"input_ids": ids}


def tokens(name, text):
    return transformers.AutoTokenizer.from_pretrained((NAMES | OTHERS)[name][0])(text, return_tensors="pt").input_ids
