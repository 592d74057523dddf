"""Pretrained GPT-2: `fplint profile examples/gpt2.py`. Needs the `hub` extra, and downloads 550 MB."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"
TEXTS = (
    "The ferry left the harbour an hour late, and by the time it reached the island the last bus had gone. We walked "
    "the four miles to the hostel in the dark, arguing about whose idea the trip had been.",
    "To make the dough, rub the butter into the flour until it looks like breadcrumbs, then add two spoons of cold "
    "water. Rest it for thirty minutes before rolling, or it will shrink in the oven.",
)


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)


def get_inputs():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for text in TEXTS:
        yield dict(tokenizer(text, return_tensors="pt"))
