"""Each recipe's emulated error on pretrained models, and Flan-T5-base's overflow in fp16 with its repair.

Uses `apply` and `emulate` alone, against plain FP32, whose own error is far below these.
"""

import copy

import torch
import transformers

import fplint

TEXT = (
    "Floating-point numbers trade range against precision, and a network that trains well in one format may"
    " overflow or stall in another. The only way to know is to measure the error on real inputs."
)
RECIPES = ("high", "autocast-fp16", "fp16", "autocast-bf16", "bf16")


def load(kind, name):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval(), dict(inputs)


def judged(output):
    if "logits" in output:
        return output.logits.double() - output.logits.double().mean(-1, keepdim=True)
    return output.last_hidden_state.double()


@torch.no_grad()
def error(model, inputs, plan):
    exact = judged(model(**inputs))
    with fplint.emulate(plan.recipe):
        output = fplint.apply(copy.deepcopy(model), plan)(**inputs)
    return f"{(judged(output) - exact).norm() / exact.norm():.1e}"


def main():
    for kind, name in [
        ("AutoModel", "distilbert/distilbert-base-uncased"),
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]:
        model, inputs = load(kind, name)
        print(name, *(f"{recipe} {error(model, inputs, fplint.Plan(recipe))}" for recipe in RECIPES), sep="  ")

    model, inputs = load("AutoModelForSeq2SeqLM", "google/flan-t5-base")
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :12]
    wide = {name: "tf32" for name, _ in model.named_modules() if name.endswith("DenseReluDense.wo")}
    for recipe in ("autocast-fp16", "fp16"):
        plain, repaired = (error(model, inputs, fplint.Plan(recipe, overrides)) for overrides in ({}, wide))
        print(f"google/flan-t5-base  {recipe} {plain}, with wo in tf32 {repaired}")


if __name__ == "__main__":
    main()
