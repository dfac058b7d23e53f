"""One YAML file, read so that every finding can name its line."""

import difflib
import os
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

MAX_BYTES = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 20

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$?)\{(?:(\w+)(?::-([^}]*))?|file:([^}]+))\}")
_FALSE_SPACES = {"\t": "tab", "\xa0": "no-break space", "\u3000": "full-width space"}
_LOST_PLACEHOLDER = re.compile(r":?\s+(#[A-Za-z_]+(?::\d+)?#)")


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


StandIn = Callable[[str, Place, str], str]  # for a variable or a secret that is not there, in a place and a value


class _Unreadable(Exception):
    pass


class Document:
    """A parsed YAML file that keeps each key's line, and collects the findings about it."""

    def __init__(self, path: Path, folder: Path, stand_in: StandIn | None = None) -> None:
        self._stand_in = stand_in
        self.findings: list[Finding] = []
        self.data: dict[str, Any] | None = None
        self._folder = folder
        self._name = str(path.relative_to(folder))
        self._lines: dict[Place, int] = {}
        self._reported: set[Place] = set()
        self._text: list[str] = []
        try:
            self.data = self._read(path)
        except _Unreadable as error:
            self.findings.append(Finding(self._name, *error.args))

    def report(self, place: Place, text: str) -> None:
        """Record a finding at a setting, unless one there already explains it."""
        if place and place in self._reported:
            return
        self._reported.add(place)
        known = next((place[:n] for n in range(len(place), 0, -1) if place[:n] in self._lines), ())
        prefix = f"{'.'.join(map(str, place))}: " if place else ""
        self.findings.append(Finding(self._name, self._lines.get(known, 1), prefix + text))

    def validate(self, model: type[Model]) -> Model | None:
        if self.data is None:
            return None
        try:
            return model.model_validate(self.data, context={"folder": self._folder})
        except ValidationError as failure:
            for error in failure.errors():
                place = tuple(step for step in error["loc"] if step != "[key]")
                if place[:-1] not in self._reported or place in self._lines:
                    self.report(place, _explain(error, model, self.data))
            return None

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise _Unreadable(1, "the file is larger than 1 MB, the limit for a configuration file")
            text = path.read_text(encoding="utf-8-sig")
            self._text = text.split("\n")
            root = YAML(typ="safe", pure=True).compose(text)
        except OSError as error:
            raise _Unreadable(1, f"the file cannot be read: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise _Unreadable(line, "the file is not in the UTF-8 encoding. Save it as UTF-8") from None
        except MarkedYAMLError as error:
            # The parser's own text quotes the line, which may hold a password.
            mark = error.problem_mark or error.context_mark
            near = "".join(self._text[max(0, mark.line - 1) : mark.line + 1])
            blank = next((name for sign, name in _FALSE_SPACES.items() if sign in near), None)
            advice = f"Replace the {blank} with plain spaces" if blank else "Check the indentation and the quotes"
            raise _Unreadable(mark.line + 1, f"this is not valid YAML: {error.problem}. {advice}") from None
        except YAMLError:
            raise _Unreadable(1, "the file holds control characters. Save it as UTF-8 text") from None
        except RecursionError:
            raise _Unreadable(1, f"the file nests deeper than {MAX_DEPTH} levels") from None
        data = {} if root is None else self._convert(root, ())
        if not isinstance(data, dict | None):
            raise _Unreadable(1, "the file must hold settings in the form `name: value`")
        return data or {}

    def _convert(self, node: Node, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(place) > MAX_DEPTH or len(self._lines) > MAX_VALUES:
            limits = f"{MAX_DEPTH} levels or {MAX_VALUES} values"
            raise _Unreadable(node.start_mark.line + 1, f"the file, with its aliases, goes beyond {limits}")
        if isinstance(node, MappingNode):
            return self._mapping(node, place)
        if isinstance(node, SequenceNode):
            for at, item in enumerate(node.value):
                self._find_lost_placeholder(item, (*place, at))
            return [self._convert(item, (*place, at)) for at, item in enumerate(node.value)]
        if str(node.tag).endswith(":null"):
            return None
        if "\0" in node.value:
            self.report(place, "the value holds a NUL character. Remove it")
        return _VARIABLE.sub(lambda found: self._variable(found, place), node.value)

    def _mapping(self, node: MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(name, str):
                raise _Unreadable(line, "a key must be plain text. Put quotes around a value with { or [")
            here = (*place, name)
            self._lines[here] = line
            if name in own:
                self.report(here, "this key is given twice. Keep one")
            own[name] = self._convert(value, here)
            self._find_lost_placeholder(key if value.value == "" else value, here)
            if name == "<<":
                bases = own.pop(name)
                for base in bases if isinstance(bases, list) else [bases]:
                    merged = base | merged if isinstance(base, dict) else merged
        return merged | own

    def _find_lost_placeholder(self, node: Node, place: Place) -> None:
        if isinstance(node.value, str) and not getattr(node, "style", None):
            rest = "".join(self._text[node.end_mark.line : node.end_mark.line + 1])[node.end_mark.column :]
            if lost := _LOST_PLACEHOLDER.match(rest):
                self.report(
                    place,
                    f"YAML reads {lost[1]} and the rest of the line as a comment. "
                    "Put the value in double quotes"
                    + (f", or write `{place[-1]}: |` with the text below it" if isinstance(place[-1], str) else ""),
                )

    def _variable(self, found: re.Match[str], place: Place) -> str:
        escaped, name, default, file = found.groups()
        if escaped:
            return found[0][1:]
        is_absent = not (self._folder / file).exists() if file else default is None and name not in os.environ
        if self._stand_in and is_absent:
            return self._stand_in(found[0], place, found.string)
        if file:
            return self._secret(file, place)
        value = os.environ.get(name) if default is None else os.environ.get(name) or default
        if value is None:
            self.report(place, f"the variable {name} is not set. Export it, or write ${{{name}:-default}}")
        return value or ""

    def _secret(self, file: str, place: Place) -> str:
        try:
            with (self._folder / file).open(encoding="utf-8-sig") as opened:
                return opened.read(MAX_BYTES).rstrip("\r\n")
        except (OSError, ValueError) as error:
            self.report(place, f"the file {file} cannot be read: {getattr(error, 'strerror', 'it is not UTF-8 text')}")
            return ""


def _keys_beside(place: Place, model: Any, value: Any) -> list[str]:
    """The keys that are valid in the section that holds `place`."""
    for step in place[:-1]:
        is_section = isinstance(model, type) and issubclass(model, BaseModel)
        model, value = model.model_fields[step].annotation if is_section else typing.get_args(model)[-1], value[step]
        while typing.get_origin(model) in (typing.Annotated, typing.Union, UnionType):
            model = next(one for one in typing.get_args(model) if not hasattr(one, "suits") or one.suits(value))
    return [field.alias or name for name, field in getattr(model, "model_fields", {}).items()]


def _explain(error: ErrorDetails, model: type[BaseModel], data: dict[str, Any]) -> str:
    match error["type"]:
        case "extra_forbidden":
            keys = _keys_beside(error["loc"], model, data)
            close = difflib.get_close_matches(str(error["loc"][-1]).lower(), keys, 1, 0.75)
            advice = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(keys)}"
            return f"this version has no such key. {advice}"
        case "missing":
            return "this key is required. Add it"
        case "value_error" if not isinstance(error["ctx"]["error"], ValidationError):
            return str(error["ctx"]["error"])
        case "literal_error":
            return f"'{error['input']}' is not supported. Use {error['ctx']['expected']}"
        case _ if error["input"] is None:
            return "the value is missing. Give one, or remove the key"
        case "model_type" | "dict_type":
            return "settings in the form `name: value` are expected here"
        case "list_type":
            return "a list is expected here. Begin each entry with `- `"
        case "bool_parsing" | "bool_type":
            return "write true or false"
        case "int_parsing" | "int_type":
            return "write a whole number, without separators"
        case "string_type":
            return "a single value is expected. Put quotes around text that starts with { or ["
    return error["msg"].replace("Input should", "the value should")
