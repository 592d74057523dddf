"""Score a Transformers model for `--evaluate`, on the texts or sounds that it is profiled with. Higher is better."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fplint.domain.errors import FplintError
from fplint.profiler.subject import Batch, Subject

Evaluate = Callable[[Any], float]

_NEW_TOKENS = 64
_NOT_PROMPTS = ("decoder_input_ids", "use_cache")


def perplexity(subject: Subject) -> Evaluate:
    """Return a function that gives minus the perplexity, over every token that follows another."""
    original: Any = subject.model
    if not original.can_generate() or original.config.is_encoder_decoder or original.main_input_name != "input_ids":
        other = "use agreement" if original.can_generate() else "write a function, and give it as FILE.py:NAME"
        raise FplintError(
            f"perplexity is for a model that predicts a text's next token, and not {subject.name}: {other}"
        )
    if all(_inputs(batch, original)["input_ids"].shape[-1] < 2 for batch in subject.batches):
        raise FplintError("perplexity needs a --text of two tokens or more")

    @torch.no_grad()
    def evaluate(model: Any) -> float:
        losses = []
        for batch in subject.batches:
            inputs = _inputs(batch, model)
            ids = inputs["input_ids"]
            logits = model(**inputs, use_cache=False).logits[:, :-1].float()
            is_real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
            is_scored = is_real[:, 1:] & is_real[:, :-1]
            losses.append(functional.cross_entropy(logits[is_scored], ids[:, 1:][is_scored].long(), reduction="none"))
        return -float(torch.cat(losses).double().mean().exp())

    return evaluate


def agreement(subject: Subject) -> Evaluate:
    """Return a function that gives the share of generated tokens that are the same as on its first call, in FP32.

    Each token is chosen after FP32's earlier ones, so that one different token does not count against all that follow.
    """
    if not subject.model.can_generate():  # type: ignore[operator]
        raise FplintError(f"{subject.name} generates no tokens: write a function, and give it as FILE.py:NAME")
    generated: list[Tensor] = []
    expected: Tensor | None = None

    @torch.no_grad()
    def evaluate(model: Any) -> float:
        nonlocal expected
        prompts = [_inputs(batch, model) for batch in subject.batches]
        if not generated:
            generated.extend([_generated(model, inputs) for inputs in prompts])
        logits = (_logits(model, inputs, tokens) for inputs, tokens in zip(prompts, generated, strict=True))
        chosen = torch.cat([each.argmax(-1).where(~each.isnan().any(-1), -1).flatten().cpu() for each in logits])
        if expected is None:
            expected = chosen
        return float((chosen == expected).double().mean()) if chosen.min() >= 0 else math.nan

    return evaluate


def _inputs(batch: Batch, model: Any) -> dict[str, Any]:
    batch = batch.copy(device=model.device)
    named = {**dict(zip((model.main_input_name, "attention_mask"), batch.args, strict=False)), **batch.kwargs}
    return {name: value for name, value in named.items() if name not in _NOT_PROMPTS}


def _generated(model: Any, inputs: dict[str, Any]) -> Tensor:
    greedy: dict[str, Any] = {
        "do_sample": False,
        "num_beams": 1,
        "max_new_tokens": _NEW_TOKENS,
        "return_dict_in_generate": True,
    }
    if not model.config.is_encoder_decoder:  # a whole text is often followed by its end, which would test nothing
        room = getattr(model.config, "max_position_embeddings", math.inf) - inputs["input_ids"].shape[-1]
        if room < 1:
            raise FplintError(
                "a --text is as long as the model's context, which leaves no room to generate: shorten it"
            )
        greedy |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), min(room, _NEW_TOKENS))
    sequences: Tensor = model.generate(**inputs, **greedy)["sequences"]
    return sequences


def _logits(model: Any, inputs: dict[str, Any], tokens: Tensor) -> Tensor:
    """Return the logits from which each generated token is chosen."""
    tokens = tokens.to(model.device)[:, :-1]
    if model.config.is_encoder_decoder:
        logits: Tensor = model(**inputs, decoder_input_ids=tokens, use_cache=False).logits
        return logits
    ids = inputs["input_ids"]
    mask = functional.pad(
        inputs.get("attention_mask", torch.ones_like(ids)), (0, tokens.shape[1] - ids.shape[1]), value=1
    )
    whole: Tensor = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    return whole[:, ids.shape[1] - 1 :]


SCORES: dict[str, Callable[[Subject], Evaluate]] = {"perplexity": perplexity, "agreement": agreement}
