"""Reads connectors' configs and offsets, as Connect's REST API or its files have them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import javaproperties

from ismstream.config.document import MAX_BYTES
from ismstream.model.errors import WrongCall

Offsets = list[tuple[dict[str, Any], dict[str, Any]]]  # each source partition with its offset


@dataclass(eq=False)
class Connector:
    name: str
    settings: dict[str, str]
    used: set[str] = field(default_factory=set)
    changes_data: bool = False  # Something that was not carried over may.
    offsets: Offsets = field(default_factory=list)
    is_running: bool = False  # as far as is known
    is_listed: bool = False  # by Connect, and not given by a user
    offered: set[str] = field(default_factory=set)  # to a sink connector, the topics of the source connectors

    @property
    def kind(self) -> str:
        return self.settings["connector.class"].rpartition(".")[2]

    @property
    def is_debezium(self) -> bool:
        return self.settings["connector.class"].startswith("io.debezium.")

    @property
    def dialect(self) -> str:
        """Of a Debezium source."""
        return "postgresql" if self.kind == "PostgresConnector" else "mysql"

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
        content: Any = _json(file, text) if is_json else javaproperties.loads(text)
    except ValueError as error:
        raise WrongCall(f"{file} is no properties file: {error}") from None
    if (
        isinstance(content, dict)
        and content
        and all(isinstance(one, dict) and "info" in one for one in content.values())
    ):
        content = [one["info"] for one in content.values()]  # the answer of GET /connectors?expand=info
    return [connector_of(one, str(file), file.stem) for one in (content if isinstance(content, list) else [content])]


def connector_of(given: Any, place: str, name: str = "") -> Connector:
    config = given.get("config", given) if isinstance(given, dict) else None
    settings = {key.strip(): _plain(value) for key, value in config.items()} if isinstance(config, dict) else {}
    if "connector.class" not in settings:
        raise WrongCall(f"{place} has no connector.class", "Give a connector's config, as JSON or properties.")
    return Connector(str(given.get("name") or settings.get("name") or name), settings)


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).strip()


def entries_in(content: Any, place: str) -> Offsets:
    try:
        entries = content["offsets"] if isinstance(content, dict) else content
        return [(dict(entry["partition"]), dict(entry["offset"] or {})) for entry in entries]
    except (KeyError, TypeError, ValueError):
        raise WrongCall(
            f"{place} holds no offsets", "Give a number, or the answer of GET /connectors/NAME/offsets."
        ) from None


def add_offsets(connectors: list[Connector], given: str) -> None:
    """A bare number is the last serial. In a file, each source connector finds its own."""
    sources = [one for one in connectors if one.kind != "JdbcSinkConnector"]
    if re.fullmatch(r"-?\d{1,60}", given.strip()):
        offsets: Offsets = [({}, {"incrementing": int(given)})]
    else:
        offsets = entries_in(_json(file := Path(given), _text(file)), given)
    if sum(one.kind == "JdbcSourceConnector" for one in sources) > 1:
        raise WrongCall("--offset does not say whose offsets they are", "Convert one JDBC source connector at a time.")
    for source in sources:
        source.offsets = offsets
