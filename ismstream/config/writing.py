"""Writes configuration files, for `init` and `from-connect`."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from ruamel.yaml import YAML

from ismstream.model.errors import WrongCall


def as_yaml(content: object, *, with_variables: bool = False) -> str:
    """Without variables, a `${` in a value stays text."""
    text, yaml = io.StringIO(), YAML()
    yaml.width = 4096
    yaml.dump(content, text)
    return text.getvalue() if with_variables else text.getvalue().replace("${", "$${")


def as_identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text).lstrip("-")[:90] or "service"


def check_free(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise WrongCall(f"{taken[0]} exists already", "Move it away, or choose another folder with -C.")
