"""A plan is one recipe plus overrides for single layers. It is stored as a JSON file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

from fplint.domain.errors import FplintError
from fplint.domain.files import write_atomically
from fplint.domain.recipes import recipe_named
from fplint.domain.schemes import SCHEMES, Scheme, scheme_named

SCHEMA = 1
WIDE = "wide"  # as an override: the module and all inside it are stored and run in FP32
_MAX_BYTES = 2**24
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("error", "speedup", "budget"), ((int, float), "a number")),
    **dict.fromkeys(("recipe", "gpu", "model", "fingerprint"), ((str,), "a string")),
    **dict.fromkeys(("meets_budget", "widen_to_fp32"), ((bool,), "true or false")),
    "judged_with": ((Mapping,), "an object"),
}
JUDGED_WITH: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("train", "logits"), (bool,)),
    **dict.fromkeys(("lr", "max_drop"), (int, float)),
    **dict.fromkeys(("steps", "max_batches", "batch_size"), (int,)),
    "evaluate": (str,),
}


@dataclass(frozen=True)
class Plan:
    recipe: str
    overrides: Mapping[str, str] = field(default_factory=dict)  # module path -> a scheme's name, or "wide"
    # What was measured when the plan was made; None in a plan written by hand.
    error: float | None = None
    speedup: float | None = None
    meets_budget: bool | None = None
    budget: float | None = None
    gpu: str | None = None
    # The model that it was made for: its class name, and a digest of its modules' paths and shapes.
    model: str | None = None
    fingerprint: str | None = None
    widen_to_fp32: bool | None = None  # the model is stored in 16 bits, and the recipe starts from FP32
    judged_with: Mapping[str, Any] | None = None  # the profile's options, which a check repeats

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, str]]]:
        """Return what two plans that run alike have in common."""
        return self.recipe, frozenset(self.overrides.items())

    @property
    def low_bit(self) -> dict[str, Scheme]:
        """Return the overrides that torchao applies."""
        named = {layer: SCHEMES[name] for layer, name in self.overrides.items() if name != WIDE}
        return {layer: scheme for layer, scheme in named.items() if scheme.is_low_bit}

    def override_of(self, layer: str) -> str | None:
        """Return the layer's own override, or "wide" if it lies inside a wide module."""
        parts = layer.split(".")
        is_inside = any(self.overrides.get(".".join(parts[:count])) == WIDE for count in range(len(parts)))
        return self.overrides.get(layer, WIDE if is_inside else None)

    def completing(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a check's options, with those that were left out set as they were for this plan."""
        own = {"budget": self.budget, "gpu": self.gpu, **(self.judged_with or {})}
        unset = [name for name in ("budget", "gpu", *JUDGED_WITH) if given.get(name) is None or given[name] is False]
        return {**given, **{name: own[name] for name in unset if own.get(name) is not None}}

    def to_dict(self) -> dict[str, Any]:
        """Return the file's contents, as strict JSON: a figure that is not finite is None."""
        data: dict[str, Any] = {"schema": SCHEMA, "recipe": self.recipe, "overrides": dict(self.overrides)}
        for each in fields(self)[2:]:
            value = getattr(self, each.name)
            if value is not None:
                data[each.name] = None if isinstance(value, float) and not math.isfinite(value) else value
        return data

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), (json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n").encode())

    @classmethod
    def of(cls, plan: object) -> "Plan":
        """Return a checked plan from a `Plan`, the path of a plan file, or that file's contents."""
        if isinstance(plan, str | PathLike):
            return cls.load(plan)
        return cls.from_dict(plan.to_dict() if isinstance(plan, Plan) else plan)

    @classmethod
    def from_dict(cls, data: object) -> "Plan":
        """Build a plan from a plan file's contents, a JSON report, or the report's "plan"."""
        if not isinstance(data, Mapping):
            raise FplintError('a plan is an object such as {"schema": 1, "recipe": "high", "overrides": {}}')
        schema = data.get("schema", SCHEMA)
        if type(schema) is not int or schema < 1:
            raise FplintError(f'"schema" must be {SCHEMA}, not {schema!r}')
        if schema > SCHEMA:
            raise FplintError(f"the plan has schema {schema} and this fplint reads {SCHEMA}: upgrade fplint")
        if "recipe" not in data and "plan" in data:
            return cls.from_dict(data["plan"])
        known = [each.name for each in fields(cls)]
        for key, value in data.items():
            # Other keys are someone's notes, but a misspelt "overrides" would silently change the plan.
            if key not in known and (meant := get_close_matches(str(key), known, 1, cutoff=0.85)):
                raise FplintError(f'unknown key "{key}": did you mean "{meant[0]}"?')
            if key in _TYPES and value is not None and not isinstance(value, _TYPES[key][0]):
                raise FplintError(f'"{key}" must be {_TYPES[key][1]}, not {value!r}')
        for key, value in (data.get("judged_with") or {}).items():
            if key in JUDGED_WITH and value is not None and type(value) not in JUDGED_WITH[key]:
                raise FplintError(f'"{key}" in "judged_with" cannot be {value!r}')
        if data.get("recipe") is None:
            raise FplintError('the plan has no "recipe"')
        recipe_named(data["recipe"])
        return cls(**{key: data[key] for key in _TYPES if key in data}, overrides=_overrides(data.get("overrides", {})))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Plan":
        try:
            with Path(path).open("rb") as stream:
                text = stream.read(_MAX_BYTES + 1)
            if len(text) > _MAX_BYTES:
                raise FplintError(f"a plan is a JSON file under {_MAX_BYTES >> 20} MiB")
            return cls.from_dict(json.loads(text, object_pairs_hook=_without_repeats))
        except OSError as error:
            raise FplintError(f"cannot read the plan {path}: {error.strerror}") from error
        except FplintError as error:
            raise FplintError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise FplintError(f"the plan {path} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise FplintError(f'"{key}" is given twice, with different values')
        data[key] = value
    return data


def _overrides(data: object) -> dict[str, str]:
    if not isinstance(data, Mapping) or not all(isinstance(layer, str) for layer in data):
        raise FplintError('"overrides" must map layers to formats, as in {"head": "tf32"}')
    return {layer: _scheme_name(layer, name) for layer, name in data.items()}


def _scheme_name(layer: str, name: object) -> str:
    try:
        return WIDE if name == WIDE else scheme_named(str(name)).name
    except FplintError:
        known = ", ".join((*SCHEMES, WIDE))
        raise FplintError(f"layer {layer!r} cannot be set to {name!r}: choose from {known}") from None
