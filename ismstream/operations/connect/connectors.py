"""Reads connectors' configs and offsets, as Connect's REST API or its files have them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import javaproperties

from ismstream.config.document import MAX_BYTES
from ismstream.model.errors import WrongCall


@dataclass
class Connector:
    name: str
    settings: dict[str, str]
    used: set[str] = field(default_factory=set)
    changes_data: bool = False  # Something that was not carried over may.

    def take(self, *keys: str, default: str = "") -> str:
        """The first of these that has a value. All count as carried over."""
        self.used |= set(keys)
        return next((self.settings[key] for key in keys if self.settings.get(key)), default)

    def word(self, *keys: str, default: str = "") -> str:
        return self.take(*keys, default=default).lower()

    def names(self, *keys: str) -> list[str]:
        return [name.strip() for name in self.take(*keys).split(",") if name.strip()]

    def number(self, key: str, default: int) -> int:
        if not re.fullmatch(r"\d{1,12}", text := self.take(key, default=str(default))):
            raise WrongCall(f"{self.name}: {key} is {text[:40]!r}", "Write a whole number.")
        return int(text)


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise WrongCall(f"{file} is larger than 1 MB, the limit for a configuration file")
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WrongCall(f"{file} is not in the UTF-8 encoding", "Save it as UTF-8.") from None
    except OSError as error:
        raise WrongCall(f"{file} cannot be read: {error.strerror}") from None


def _json(file: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise WrongCall(f"{file}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise WrongCall(f"{file} nests too deeply, or holds a number that is too long") from None


def read_connectors(file: Path) -> list[Connector]:
    text = _text(file)
    try:
        is_json = text.lstrip()[:1] in ("{", "[") or '"connector.class"' in text
        content = _json(file, text) if is_json else javaproperties.loads(text)
    except ValueError as error:
        raise WrongCall(f"{file} is no properties file: {error}") from None
    found = []
    for one in content if isinstance(content, list) else [content]:
        config = one.get("config", one) if isinstance(one, dict) else None
        settings = {key.strip(): _plain(value) for key, value in config.items()} if isinstance(config, dict) else {}
        if "connector.class" not in settings:
            raise WrongCall(f"{file} has no connector.class", "Give a connector's config, as JSON or properties.")
        found.append(Connector(str(one.get("name") or settings.get("name") or file.stem), settings))
    return found


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).strip()


def read_offsets(given: str | None) -> dict[str, int]:
    """The last serial by table. A bare number, or a query's offset, stands under the empty name."""
    if given is None or re.fullmatch(r"-?\d{1,60}", given.strip()):
        return {} if given is None else {"": int(given)}
    content = _json(file := Path(given), _text(file))
    try:
        entries = content["offsets"] if isinstance(content, dict) else content
        return {str(entry["partition"].get("table", "")): int(entry["offset"]["incrementing"]) for entry in entries}
    except (KeyError, TypeError, ValueError, AttributeError):
        remedy = "Give a number, or the answer of GET /connectors/NAME/offsets."
        raise WrongCall(f"{file} holds no `incrementing` offset", remedy) from None
