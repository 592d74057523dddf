"""Describes what Python, torch and the training frameworks do when they are called, as far as the rules care."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):  # each registers its stubs when it is imported
    import_module(f"{__name__}.{_module.name}")
