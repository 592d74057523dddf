"""Propose inputs from a model's layers and the names of its arguments."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from torch import nn

_LONGEST_GUESS = 1024
_LENGTH = re.compile(
    r"block_size|n_ctx|n_positions|(max_)?(seq|sequence|context)_?(len|length|size)|max_(len|length|pos\w*)"
)
_RESOLUTION = re.compile(r"(img|image|input|im|crop)_?(size|res|resolution)|resolution")
_IMAGE_SIZES = (224, 256, 32, 28, 64, 128, 96, 48, 84, 227, 299, 512)
_LENGTHS = (128, 64, 32, 16, 8)
_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Proposal:
    template: str  # an `--input` value, with {n} for the number of samples and {s} for a size to be found
    usual_sizes: tuple[int, ...] = (1,)
    known_sizes: tuple[int, ...] = ()  # those that the model's attributes name
    has_transpose: bool = False  # another proposal has the samples and the steps the other way round

    def spec(self, samples: int, size: int) -> str:
        return self.template.format(n=samples, s=size, next=size + 1)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.known_sizes, *self.usual_sizes)))

    @property
    def free_dims(self) -> int:
        return self.template.count("{s}")


# For a model that makes its own features before its first layer: of a picture, or of a cloud of points.
_UNPROCESSED = (
    Proposal("{n}x3x{s}x{s}", _IMAGE_SIZES),
    Proposal("{n}x3x{s}", (1024,)),
    Proposal("{n}x{s}x3", (1024,)),
)


def proposals(model: nn.Module) -> list[Proposal]:
    """Propose first inputs, the likeliest first, from the first few layers and the first of each kind."""
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, (*_LAYERS, *_CONVOLUTIONS))]
    first_of_kind = {type(part): part for _, part in reversed(layers)}
    chosen = [(name, part) for n, (name, part) in enumerate(layers) if n < 3 or part is first_of_kind[type(part)]]
    chosen.sort(key=lambda layer: bool(re.search("pos|wpe|time|label|class|cond", layer[0])))
    positions = [
        part.num_embeddings for name, part in layers if isinstance(part, nn.Embedding) and re.search("pos|wpe", name)
    ]
    lengths = tuple(min(length, _LONGEST_GUESS) for length in (*_attributes(model, _LENGTH), *positions))
    resolutions = _attributes(model, _RESOLUTION)
    found = [proposal for _, part in chosen for proposal in _for_layer(part, lengths, resolutions)]
    if any(re.search("user", name) for name, _ in chosen):  # A recommender takes one id for each sample.
        found.sort(key=lambda proposal: proposal.free_dims)
    return list(dict.fromkeys((*found, *_UNPROCESSED))) if found else []


def _attributes(model: nn.Module, pattern: re.Pattern[str]) -> tuple[int, ...]:
    holders = [holder for part in model.modules() for holder in (part, *vars(part).values())]
    values = (
        value[-1] if isinstance(value, tuple | list) and value else value
        for holder in holders
        for name, value in getattr(holder, "__dict__", {}).items()
        if pattern.fullmatch(name)
    )
    return tuple(dict.fromkeys(value for value in values if type(value) is int and value > 1))[:3]


def _for_layer(layer: nn.Module, lengths: tuple[int, ...], resolutions: tuple[int, ...]) -> Iterator[Proposal]:
    def sequences(rest: str) -> Iterator[Proposal]:
        for order in ("{n}x{s}", "{s}x{n}"):
            yield Proposal(order + rest, _LENGTHS, lengths, has_transpose=True)

    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        yield from sequences(f":int64:{layer.num_embeddings}")
        yield Proposal(f"{{n}}:int64:{layer.num_embeddings}")
    elif isinstance(layer, nn.RNNBase):
        yield from sequences(f"x{layer.input_size}")
    elif isinstance(layer, nn.MultiheadAttention):
        yield from sequences(f"x{layer.embed_dim}")
    elif isinstance(layer, nn.Linear | nn.RNNCellBase):
        features = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
        yield Proposal(f"{{n}}x{features}")
        yield from sequences(f"x{features}")
        for channels in (1, 3):
            if (side := math.isqrt(features // channels)) > 1 and channels * side * side == features:
                yield Proposal(f"{{n}}x{channels}x{side}x{side}")
    elif isinstance(layer, _CONVOLUTIONS):
        yield from _for_convolution(len(layer.kernel_size), layer.in_channels, layer.transposed, lengths, resolutions)


def _for_convolution(
    dims: int, channels: int, transposed: bool, lengths: tuple[int, ...], resolutions: tuple[int, ...]
) -> Iterator[Proposal]:
    start = f"{{n}}x{channels}"
    if transposed:
        yield Proposal(start + "x{s}" * dims, (1, 4, 8))
        yield Proposal(start)
    elif dims == 1:
        templates = [start + "x{s}", f"{{n}}x{{s}}x{channels}"]
        if channels == 1:
            templates.append("{n}x{s}")
        yield from (Proposal(template, (1024, *_LENGTHS, 16000), lengths) for template in templates)
    elif dims == 2:
        sizes = _IMAGE_SIZES if channels <= 16 else (32, 16, 8, 7)
        for template in (start + "x{s}x{s}", f"{{n}}x{{s}}x{{s}}x{channels}", f"{{n}}x8x{channels}x{{s}}x{{s}}"):
            yield Proposal(template, sizes, resolutions)
        if channels == 1:
            yield Proposal("{n}x{s}x{s}", sizes, resolutions)
    else:
        yield Proposal(start + "x{s}x{s}x{s}", (32, 64, 16), resolutions)
        yield Proposal(start + "x16x{s}x{s}", (112, 224, 64), resolutions)


def later_proposals(name: str, first: Proposal, known: list[Proposal]) -> list[Proposal | None]:
    """Propose inputs for a later argument. None stands for the same as the first."""
    ids = [proposal for proposal in known if "int64" in proposal.template]
    if "mask" in name:
        templates = ["{n}x{s}:int64:1..2", "none"] if "attention" in name else ["none", "{n}x{s}:int64:1..2"]
    elif re.search("hid|state|mem|cache|^[hc][0x]?$", name):
        templates = ["none"]
    elif "len" in name:
        templates = ["{n}:int64:{s}..{next}"]
    elif re.fullmatch(r"t|ts|time\w*|steps?|sigmas?|noise_level", name):
        templates = ["{n}:int64:100", "{n}", "{n}x1"]
    elif re.fullmatch(r"y|c|labels?|class\w*|cond\w*", name):
        templates = [*(p.template for p in ids if not p.free_dims), "{n}:int64:2"]
    else:
        templates = []
    # A second sequence of ids gets the smallest vocabulary, which every table accepts.
    smallest = min((int(p.template.rpartition(":")[2]) for p in ids), default=0)
    same = Proposal(f"{first.template.rpartition(':')[0]}:{smallest}") if first in ids else None
    return [*map(Proposal, templates), same, *(p for p in known if p != first)]


def joined(whole: Proposal) -> Iterator[tuple[Proposal, Proposal]]:
    """Yield pairs of inputs that concatenate into this one: an image and its condition, or a state and an action."""
    if match := re.fullmatch(r"\{n\}x(\d+)((x\{s\})*)", whole.template):
        width, rest = int(match[1]), match[2]
        parts = (3, 1) if rest else (width - width // 4,)
        for part, shape in product(parts, dict.fromkeys((rest, ""))):
            if part < width:
                yield replace(whole, template=f"{{n}}x{part}{rest}"), Proposal(f"{{n}}x{width - part}{shape}")
