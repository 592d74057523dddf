"""Write a plan with low-bit layers as torchao's code, so that production needs no fplint."""

import re
from collections.abc import Iterator

from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Profile, Quantisation
from fplint.domain.schemes import Scheme
from fplint.report.plain import quoted


def lines(profile: Profile) -> list[str]:
    """Return the code, or nothing if the plan has overrides that only `fplint.apply` can give."""
    plan, facts = profile.plan, profile.quantisation
    if facts is None or plan.overrides.keys() - {*plan.low_bit, *facts.uncast}:
        return []
    groups: dict[tuple[Scheme, str], list[str]] = {}
    for layer, scheme in plan.low_bit.items():
        assert scheme.torchao
        groups.setdefault((scheme, scheme.torchao.config.code.format(block=facts.blocks[layer])), []).append(layer)
    imports = {"torchao.quantization": {"FqnToConfig", "quantize_"}}
    body = ["configs = {}"]
    for (scheme, config), layers in groups.items():
        assert scheme.torchao
        imports.setdefault(scheme.torchao.config.modules[0], set()).update(re.findall(r"(\w+)\(", config))
        body += [f"config = {config}", *_assignments(layers)]
    return [
        *(["import copy"] if facts.uncast else []),
        *(f"from {module} import {', '.join(sorted(names))}" for module, names in imports.items()),
        *(["torch.backends.mha.set_fastpath_enabled(False)"] if facts.has_fast_path else []),
        *_recipe(plan, facts),
        *body,
        "quantize_(model, FqnToConfig(configs), filter_fn=None)  # on the GPU; then torch.compile",
    ]


def _recipe(plan: Plan, facts: Quantisation) -> Iterator[str]:
    recipe = RECIPES[plan.recipe]
    if recipe.kind == "flag":
        yield f'torch.set_float32_matmul_precision("{recipe.name}")'
        return
    if facts.uncast:
        names = ", ".join(map(quoted, facts.uncast))
        yield f"kept = {{name: copy.deepcopy(model.get_submodule(name)) for name in [{names}]}}"
    yield f"model = model.to(torch.{recipe.format.dtype})  # and cast floating inputs likewise"
    if facts.uncast:
        yield from ("for name, module in kept.items():", "    model.set_submodule(name, module)")


def _assignments(layers: list[str]) -> Iterator[str]:
    """Yield a statement for each family of layers that differ in their first number."""
    families: dict[tuple[str, str | None], list[int]] = {}
    for layer in layers:
        if match := re.fullmatch(r"([\w.]*?(?:^|\.))(0|[1-9][0-9]*)((?:\.[\w.]*)?)", layer, re.ASCII):
            families.setdefault((match[1], match[3]), []).append(int(match[2]))
        else:
            families[layer, None] = []
    for (before, after), numbers in families.items():
        if len(numbers) < 2:
            yield f"configs[{quoted(before + ''.join(map(str, numbers)) + (after or ''))}] = config"
            continue
        first, last = min(numbers), max(numbers)
        which = f"range({first}, {last + 1})" if last - first + 1 == len(numbers) else repr(tuple(sorted(numbers)))
        yield f'configs |= {{f"{before}{{i}}{after}": config for i in {which}}}'
