"""Libraries that few users need, and that are therefore installed as extras."""

import importlib
from types import ModuleType

from ismstream.model.errors import Misconfigured


def from_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Misconfigured(f"{module} is not installed", f"Run: pip install 'ismstream[{extra}]'") from error
