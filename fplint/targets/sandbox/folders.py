"""The folders that stay real without being asked for: the download caches, and the compilers' caches."""

import os
from collections.abc import Iterator
from pathlib import Path

# Each library's home folder, the caches in it, and what else it keeps there.
_HOMES = {
    "HF_HOME": (
        "huggingface",
        ("hub", "xet", "datasets", "modules", "assets"),
        ("token", "stored_tokens", "accelerate"),
    ),
    "TORCH_HOME": ("torch", ("hub", "kernels"), ()),
}
_NAMED_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE")


def _cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def download_caches() -> Iterator[Path]:
    """Yield each library's home, or only the caches in it if it holds other things too, as with `HF_HOME=/data`."""
    for variable, (name, caches, others) in _HOMES.items():
        home = Path(os.path.expanduser(os.environ.get(variable) or _cache_root() / name))
        held = {name for name in os.listdir(home) if not name.startswith(".")} if os.access(home, os.R_OK) else set()
        if held <= {*caches, *others}:
            yield home
            yield from (home / cache for cache in caches if cache in held)  # it may be a link to another disk
        else:
            yield from (home / cache for cache in caches)
    yield from (Path(os.path.expanduser(folder)) for folder in map(os.environ.get, _NAMED_CACHES) if folder)


def compiler_caches() -> dict[str, Path | None]:
    """Return the variable that names each cache, with its folder if that exists."""
    defaults = {
        "CUDA_CACHE_PATH": os.path.expanduser("~/.nv/ComputeCache"),
        "TRITON_CACHE_DIR": os.path.expanduser("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": str(_cache_root() / "torch_extensions"),
        "TORCHINDUCTOR_CACHE_DIR": "",
    }
    folders = {variable: os.environ.get(variable) or default for variable, default in defaults.items()}
    return {variable: Path(folder) if os.path.isdir(folder) else None for variable, folder in folders.items()}
