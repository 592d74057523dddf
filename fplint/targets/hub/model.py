"""Load a Transformers model with the head and the dtypes that its users get."""

from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.domain.wording import some
from fplint.profiler.subject import Subject, Today, widen_weights
from fplint.profiler.usercode import user_code
from fplint.targets.hub.batches import BatchEncoder
from fplint.targets.hub.objectives import with_training
from fplint.targets.request import Request
from fplint.targets.sizing import refuse_if_weights_too_large
from fplint.targets.weights import NARROW_NAMES, load_weights, widened


def hub_subject(request: Request, name: str) -> Subject:
    library = _transformers()
    config = _config(library, name, request.trust_remote_code)
    loader, options = _loader(library, config, request.trust_remote_code)
    with user_code(f"loading {name}"):
        with torch.device("meta"):
            refuse_if_weights_too_large(name, loader.from_config(config, **options) if options else loader(config))
        dtype = {"dtype": torch.float32} if request.weights else {}
        model, info = loader.from_pretrained(name, output_loading_info=True, **dtype, **options)
    stored = widen_weights(model)  # now, so that one copy of the weights is held
    warnings, notes = _about_weights(name, model, sorted(info["missing_keys"]))
    if request.weights:
        warnings, notes = (), load_weights(model, request.weights, request.train)
    encoder = BatchEncoder(request, name, model, library)
    inputs = encoder.inputs()
    subject = Subject(
        f"{name} ({type(model).__name__})",
        model,
        inputs.batches,
        warnings=(*warnings, *inputs.warnings),
        assumptions=(*(() if stored else notes), *inputs.assumptions),
        today=Today(weights=stored) if stored else None,
        current_detail="the model as from_pretrained loads it" if stored else "",
        input_help=inputs.help,
    )
    if not request.train:
        return subject
    return with_training(subject, lambda: getattr(encoder.tokenizer, "mask_token_id", None))


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise FplintError("this target needs Transformers: pip install 'fplint[hub]'") from error
    return transformers


def _config(library: Any, name: str, trust_remote_code: bool) -> Any:
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise FplintError(
                f"{name} needs Python code from its own repository. Read it, and add --trust-remote-code to run it"
            ) from error
        cause = str(error).strip()  # in full: its later lines say how to get access
        raise FplintError(f"cannot load {name!r}: {cause}\nWrite hf:owner/model, or a saved model's folder.") from error
    if getattr(config, "quantization_config", None):
        raise FplintError(f"{name} is quantized. Profile the floating-point model that it was made from")
    return config


def _loader(library: Any, config: Any, trust_remote_code: bool) -> tuple[Any, dict[str, bool]]:
    """Return the class to load with, and the options that an Auto class needs."""
    architecture = (config.architectures or [""])[0]
    remote = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    autos = [auto for auto in remote if auto.startswith("AutoModel") and hasattr(library, auto)]
    if not autos and hasattr(library, architecture):
        return getattr(library, architecture), {}
    auto = max(autos, key=lambda auto: remote[auto].endswith(f".{architecture}"), default="AutoModel")
    return getattr(library, auto), {"trust_remote_code": trust_remote_code}


def _about_weights(name: str, model: nn.Module, missing: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    warning = f"{len(missing)} of the weights are random, since {name} lacks them: {some(missing, 6)}."
    # The config's dtype is often not what the file holds, so ask the values.
    weight = max(model.parameters(), key=torch.numel).detach().flatten()[:1_000_000]
    narrow = [label for dtype, label in NARROW_NAMES.items() if torch.equal(weight.to(dtype).float(), weight)]
    return (warning,) if missing else (), tuple(widened(name, label) for label in narrow[:1])
