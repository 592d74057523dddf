"""Encode texts, pictures and sounds as a Transformers model takes them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fplint.domain.errors import FplintError
from fplint.profiler.subject import Batch
from fplint.profiler.usercode import user_code
from fplint.targets.hub import samples
from fplint.targets.inputs import RANDOM_INPUTS, Inputs, from_specs, given_inputs, matched_to
from fplint.targets.request import Request
from fplint.targets.signatures import signature_of

_OPTIONS = {"input_ids": "--text", "pixel_values": "--image", "input_features": "--audio", "input_values": "--audio"}
_BUILT_IN = len(samples.TEXTS)
_ANSWER_TOKENS = 32

Encoded = dict[str, Any]


@dataclass(frozen=True)
class BatchEncoder:
    request: Request
    name: str
    model: Any
    library: Any  # the transformers module

    def inputs(self) -> Inputs:
        given = {"--text": self.request.texts, "--image": self.request.images, "--audio": self.request.audio}
        if tensors := given_inputs(self.request):
            if any(given.values()):
                raise FplintError("give tensors (--input, --inputs) or samples (--text, --image, --audio), not both")
            return self._completed(replace(tensors, batches=(matched_to(self.model.forward, tensors.batches[0]),)))
        takes = self._options()
        if wrong := [option for option, values in given.items() if values and option not in takes]:
            raise FplintError(f"{wrong[0]} does not apply to {self.name}, which takes {' and '.join(takes)}")
        if takes == ["--text"] and not self.request.texts and self.tokenizer is None:
            length = min(128, self._longest() or 128)
            ids = from_specs([f"input_ids=1x{length}:int64:{self.model.get_input_embeddings().weight.shape[0]}"])
            return self._completed(Inputs((ids,), (RANDOM_INPUTS,), (f"{self.name} has no tokenizer.",)))

        encode = {"--text": self._texts, "--image": self._images, "--audio": self._sounds}
        parts = [encode[option]() for option in takes]
        count = max(len(given[option]) for option in takes) or _BUILT_IN
        merged = ({k: v for part in row for k, v in part.items()} for row in zip(*map(cycle, parts), strict=True))
        built_in = [option for option in takes if not given[option]]
        warnings = tuple(
            f"The inputs are synthetic, which can hide overflow. Give real ones with {option} FILE."
            for option in built_in
            if option != "--text"
        )
        notes = ("The texts are fplint's own. Give yours with --text.",) if "--text" in built_in else ()
        batches = tuple(Batch((), self._accepted(encoded)) for encoded in islice(merged, count))
        return self._completed(Inputs(batches, warnings, notes, f"Give other inputs with {takes[0]} or --inputs FILE."))

    def _options(self) -> list[str]:
        """Return the options whose samples the model takes."""
        if hasattr(self.model, "get_text_features") and hasattr(self.model, "get_image_features"):
            return ["--text", "--image"]
        if self.model.main_input_name not in _OPTIONS:
            raise FplintError(f"{self.name} takes {self.model.main_input_name}: give it with --inputs FILE or --input")
        return [_OPTIONS[self.model.main_input_name]]

    def _accepted(self, encoded: Encoded) -> Encoded:
        return {key: value for key, value in encoded.items() if key in signature_of(self.model.forward).parameters}

    def _preprocessor(self, kind: str) -> Any:
        with user_code(f"loading the preprocessor of {self.name}"):
            return getattr(self.library, kind).from_pretrained(
                self.name, trust_remote_code=self.request.trust_remote_code
            )

    @cached_property
    def tokenizer(self) -> Any:
        """Return the tokenizer, or None for a folder without one, where Transformers may make up an empty one."""
        if Path(self.name).is_dir() and not any(
            word in path.name for path in Path(self.name).iterdir() for word in ("token", "vocab", "piece")
        ):
            return None
        return self._preprocessor("AutoTokenizer")

    def _longest(self) -> int | None:
        """Return how many tokens the model takes, if its config says."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        padding = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        reserved = 0 if padding is None else padding + 1  # RoBERTa's positions start after its padding's
        return positions - reserved if isinstance(positions, int) and positions > 0 else None

    def _texts(self) -> list[Encoded]:
        if self.tokenizer is None:
            raise FplintError(f"--text needs a tokenizer, and {self.name} holds none. Give token ids with --inputs")
        longest = self._longest()
        if not self.request.texts:
            limit = {"truncation": True, "max_length": longest} if longest else {}
            return [dict(self.tokenizer(text, return_tensors="pt", **limit)) for text in samples.TEXTS]
        if not all(map(str.strip, self.request.texts)):
            raise FplintError("--text is empty")
        with user_code("tokenizing --text"):
            encoded = [dict(self.tokenizer(text, return_tensors="pt")) for text in self.request.texts]
        length = max(tokens["input_ids"].shape[1] for tokens in encoded)
        if longest and length > longest:
            raise FplintError(f"a --text has {length} tokens, and {self.name} takes at most {longest}: shorten it")
        return encoded

    def _images(self) -> list[Encoded]:
        processor = self._preprocessor("AutoImageProcessor")
        pictures = list(map(_read_image, self.request.images)) or list(map(samples.picture, range(_BUILT_IN)))
        with user_code("preparing the images"):
            return [dict(processor(picture, return_tensors="pt")) for picture in pictures]

    def _sounds(self) -> list[Encoded]:
        extractor = self._preprocessor("AutoFeatureExtractor")
        rate, longest = extractor.sampling_rate, getattr(extractor, "n_samples", None)
        sounds = [_read_sound(path, rate, longest) for path in self.request.audio]
        with user_code("preparing the audio"):
            return [
                dict(extractor(sound, sampling_rate=rate, return_tensors="pt"))
                for sound in sounds or [samples.speech(seed, rate) for seed in range(_BUILT_IN)]
            ]

    def _completed(self, inputs: Inputs) -> Inputs:
        """Switch off the cache of keys and values, and give a decoder something to read."""
        parameters = signature_of(self.model.forward).parameters
        extra = {"use_cache": False} if "use_cache" in parameters else {}
        batches = [replace(batch, kwargs=extra | dict(batch.kwargs)) for batch in inputs.batches]
        if "decoder_input_ids" not in parameters or "decoder_input_ids" in batches[0].kwargs:
            return replace(inputs, batches=tuple(batches))
        source = "the start of its text" if self.model.main_input_name == "input_ids" else "a fixed sentence"
        notes = (*inputs.assumptions, f"The decoder reads {source}.")
        return replace(inputs, batches=tuple(map(self._with_decoder_input, batches)), assumptions=notes)

    def _with_decoder_input(self, batch: Batch) -> Batch:
        first = batch.tensors()[0]
        configs = (
            self.model.config,
            getattr(self.model, "generation_config", None),
            self.model.config.get_text_config(),
        )
        start = next((n for c in configs if (n := getattr(c, "decoder_start_token_id", None)) is not None), 0)
        if not first.is_floating_point():
            answer = first[:, :_ANSWER_TOKENS].long()
        elif self.tokenizer:
            answer = self.tokenizer(samples.TRANSCRIPT, return_tensors="pt").input_ids.expand(len(first), -1)
            answer = answer[:, int(answer[0, 0] == start) :]
        else:
            answer = torch.arange(1, 9).expand(len(first), -1)
        shifted = torch.cat([torch.full_like(answer[:, :1], start), answer[:, :-1]], dim=1)
        return Batch(batch.args, {**batch.kwargs, "decoder_input_ids": shifted}, (answer.clone(),))


def _read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FplintError(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from error


def _read_sound(path: Path, rate: int, longest: int | None) -> Any:
    import soundfile  # type: ignore[import-untyped]

    try:
        with path.open("rb") as stream:
            channels, own_rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except OSError as error:
        raise FplintError(f"cannot read {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise FplintError(f"cannot read {path}: {error.error_string} Give WAV, FLAC, Ogg or MP3") from error
    length = round(len(channels) * rate / own_rate)
    if length < rate // 10:
        raise FplintError(f"{path} holds less than a tenth of a second of sound")
    if longest and length > longest:
        raise FplintError(f"{path} lasts {length / rate:.1f} s, and the model hears {longest / rate:g} s: give a part")
    # Resampling through the spectrum also removes what the new rate cannot hold.
    return np.fft.irfft(np.fft.rfft(channels.mean(axis=1)), length).astype(np.float32) * (length / len(channels))
