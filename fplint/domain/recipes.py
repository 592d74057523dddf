"""Recipes are the whole-model precision settings that people choose among."""

from dataclasses import dataclass
from typing import Literal

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, FP16, FP32, TF32, Format
from fplint.domain.schemes import Scheme, scheme_of

RecipeKind = Literal["flag", "autocast", "cast"]  # set_float32_matmul_precision, torch.autocast, or model.to(dtype)


@dataclass(frozen=True)
class Recipe:
    name: str
    kind: RecipeKind
    format: Format  # of its matmuls; cuDNN's FP32 convolutions and RNNs use TF32 under every recipe

    @property
    def scheme(self) -> Scheme:
        return scheme_of(self.format)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("highest", "flag", FP32),
        Recipe("high", "flag", TF32),
        Recipe("medium", "flag", TF32),  # on CUDA the same as "high"
        Recipe("autocast-bf16", "autocast", BF16),
        Recipe("autocast-fp16", "autocast", FP16),
        Recipe("bf16", "cast", BF16),
        Recipe("fp16", "cast", FP16),
    )
}
HIGHEST = RECIPES["highest"]


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise FplintError(f"unknown recipe {name!r}: choose from {', '.join(RECIPES)}")
    return RECIPES[name]
