"""The single message transforms that a topic config can express."""

import re
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import for_python

_CASTS = {
    "int8": "tinyint", "int16": "smallint", "int32": "integer", "int64": "bigint", "float32": "float",
    "float64": "double", "boolean": "boolean", "string": "varchar",
}  # fmt: skip
_OF_RECORD = {"topic": '"#topic"', "partition": '"#partition"', "offset": '"#offset"', "timestamp": '"#time"'}
_OF_CHANGE = {
    "op": "case \"#operation\" when 'insert' then 'c' else left(\"#operation\", 1) end",
    "source.ts_ms": 'epoch_ms("#committed_at")',
}
_PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
Origin = Literal["table", "topic"]


def quoted(name: str) -> str:
    """For use within an expression, where a name may be one of SQL's words."""
    return '"' + name.replace('"', '""') + '"'


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


class TopicRouter:
    def __init__(self, pattern: str, replacement: str) -> None:
        self.pattern, self._regex, self._replacement = pattern, re.compile(for_python(pattern)), replacement

    def __call__(self, topic: str) -> str:
        if (found := self._regex.fullmatch(topic)) is None:
            return topic
        groups = {str(at): text for at, text in enumerate([found[0], *found.groups()])} | found.groupdict()
        return re.sub(r"\$(\d)|\$\{(\w+)\}", lambda at: groups.get(at[1] or at[2]) or "", self._replacement)


@dataclass
class Transforms:
    """What has been done to a record so far. A field that none has named is the source's column of that name."""

    has_envelope: bool = False
    routes: list[TopicRouter] = field(default_factory=list)
    key: list[str] = field(default_factory=list)
    has_own_key: bool = False  # It is made of the value's fields.
    only: list[str] | None = None  # the fields that are left, once they have been listed
    renamed: dict[str, str] = field(default_factory=dict)  # each with the source's column
    computed: dict[str, str] = field(default_factory=dict)
    date_formats: dict[str, str] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)  # the source's columns that no field of their name has
    excluded: list[str] = field(default_factory=list)  # those of them that no field has at all
    masks: dict[str, str] = field(default_factory=dict)  # the source's columns, each with its constant
    drops_deletes: bool = False
    outbox: str | None = None  # the prefix of the router's settings

    def topic(self, name: str) -> str:
        for route in self.routes:
            name = route(name)
        return name

    def expression(self, name: str) -> str:
        return self.computed.get(name) or quoted(self.renamed.get(name, name))

    def compute(self, name: str, expression: str) -> None:
        self.computed[name] = expression
        self.only = self.only and list(dict.fromkeys([*self.only, name]))

    def exclude(self, name: str) -> None:
        self.only = self.only and [one for one in self.only if one != name]
        origin, expression = self.renamed.pop(name, name), self.computed.pop(name, None)
        self.date_formats.pop(name, None)
        self.gone.append(origin)
        self.excluded += [origin] * (expression is None)

    def rename(self, names: dict[str, str]) -> None:
        moved = [(new, self.renamed.pop(old, old), self.computed.pop(old, None)) for old, new in names.items()]
        for new, origin, expression in moved:
            self.gone.append(origin)
            self.renamed[new] = origin
            self.computed |= {new: expression} if expression else {}
        self.date_formats = {names.get(name, name): pattern for name, pattern in self.date_formats.items()}
        self.only = self.only and [names.get(name, name) for name in self.only]

    def mask(self, name: str, constant: str) -> None:
        if name in self.computed:
            self.computed[name] = f"case when {self.computed[name]} is not null then {_text(constant)} end"
        else:
            self.masks[self.renamed.get(name, name)] = constant

    def mapping(self, hidden: "Transforms") -> dict[str, Any]:
        """A sink's keys. What `hidden` excludes and masks, the source does."""
        own = deepcopy(self)
        for origin, constant in self.masks.items():
            if origin not in hidden.masks:
                name, value = next((new for new, old in self.renamed.items() if old == origin), origin), quoted(origin)
                masked = _text(constant) if constant else f"if(typeof({value}) = 'VARCHAR', '', '0')"
                own.computed[name] = own.expression(name).replace(
                    value, f"case when {value} is not null then {masked} end"
                )
        names = own.only if own.only is not None else [*own.renamed, *own.computed]
        columns = {name: own.computed.get(name) or own.renamed.get(name, name) for name in names}
        gone = [name for name in dict.fromkeys(own.gone) if name not in hidden.excluded and name not in columns]
        keys = {"columns": columns, "date_formats": own.date_formats}
        others = {"other_columns": bool(columns), "omit": gone} if own.only is None else {}
        return {key: value for key, value in (keys | others).items() if value}


class _Settings:
    """Of one transform."""

    def __init__(self, connector: Connector, prefix: str) -> None:
        self._connector, self.prefix = connector, prefix

    def get(self, *keys: str, default: str = "") -> str:
        return self._connector.take(*(self.prefix + key for key in keys), default=default)

    def names(self, *keys: str) -> list[str]:
        return self._connector.names(*(self.prefix + key for key in keys))

    def pairs(self, key: str) -> dict[str, str]:
        return {left.strip(): right.strip() for left, _, right in (one.partition(":") for one in self.names(key))}


def read_transforms(connector: Connector, notes: list[str], before: Transforms, origin: Origin) -> Transforms:
    """`before` is what an earlier connector has done, but for its routes."""
    found = deepcopy(before)
    found.routes = []
    for alias in connector.names("transforms"):
        own = _Settings(connector, f"transforms.{alias}.")
        kind = own.get("type").rpartition(".")[2]
        if own.get("predicate") or not _carry(kind, own, found, origin):
            connector.changes_data = True
            notes.append(
                f"{connector.name}: the transform {alias} ({kind}). Express it in the sink's `columns` or `where`"
            )
            connector.used |= {key for key in connector.settings if key.startswith(own.prefix)}
    return found


def _carry(kind: str, own: _Settings, found: Transforms, origin: Origin) -> bool:
    if kind == "RegexRouter":
        try:
            found.routes.append(TopicRouter(own.get("regex"), own.get("replacement")))
        except re.error:
            return False
        return True
    if kind == "EventRouter" and found.has_envelope:
        found.outbox = own.prefix
        return True
    if kind in ("ExtractNewRecordState", "UnwrapFromEnvelope") and found.has_envelope:
        return _unwrap(own, found)
    if kind == "ExtractField$Key":
        found.key = [own.get("field")]
        return True
    if kind == "InsertField$Value" and not found.has_envelope:
        return _insert(own, found, origin)
    carry = {
        "ValueToKey": _value_to_key, "ReplaceField$Value": _replace, "MaskField$Value": _mask, "Cast$Value": _cast,
        "TimestampConverter$Value": _convert_time,
    }.get(kind)  # fmt: skip
    return carry is not None and not found.has_envelope and bool(carry(own, found))


def _unwrap(own: _Settings, found: Transforms) -> bool:
    found.has_envelope = False
    older = own.get("delete.handling.mode", default="drop").lower(), own.get("drop.tombstones").lower()
    fallback = "rewrite" if older[0] == "rewrite" else "drop" if older == ("drop", "true") else "tombstone"
    mode = own.get("delete.tombstone.handling.mode", default=fallback).lower()
    found.drops_deletes = mode == "drop"
    added = own.pairs("add.fields")
    for name in added.keys() & _OF_CHANGE.keys():
        found.compute(
            own.get("add.fields.prefix", default="__") + (added[name] or name.replace(".", "_")), _OF_CHANGE[name]
        )
    return not mode.startswith("rewrite") and added.keys() <= _OF_CHANGE.keys()


def _value_to_key(own: _Settings, found: Transforms) -> bool:
    found.key, found.has_own_key = own.names("fields"), True
    return True


def _replace(own: _Settings, found: Transforms) -> bool:
    if included := own.names("include", "whitelist"):
        is_gone = {*found.gone} - {*found.renamed, *found.computed}
        found.only = [name for name in included if name in (found.only or included) and name not in is_gone]
    for name in own.names("exclude", "blacklist"):
        found.exclude(name)
    found.rename(own.pairs("renames"))
    return True


def _mask(own: _Settings, found: Transforms) -> bool:
    for name in own.names("fields"):
        found.mask(name, own.get("replacement"))
    return True


def _insert(own: _Settings, found: Transforms, origin: Origin) -> bool:
    """A name may end in ! or ?, for a field that is required or optional."""
    parts = {name.rstrip("!?"): value for part, value in _OF_RECORD.items() if (name := own.get(f"{part}.field"))}
    if name := own.get("static.field"):
        found.compute(name.rstrip("!?"), _text(own.get("static.value")))
    for name, value in parts.items() if origin == "topic" else ():
        found.compute(name, value)
    return origin == "topic" or not parts


def _cast(own: _Settings, found: Transforms) -> bool:
    if not set((types := own.pairs("spec")).values()) <= _CASTS.keys():
        return False
    for name, type_ in types.items():
        value = found.expression(name)
        # Java cuts a fraction off, where SQL would round it.
        whole = f"regexp_replace(replace(replace({value}::varchar, 'true', '1'), 'false', '0'), '\\.\\d*$', '')"
        found.compute(name, f"cast({whole if type_.startswith('int') else value} as {_CASTS[type_]})")
    return True


def _convert_time(own: _Settings, found: Transforms) -> bool:
    name, target, pattern = own.get("field"), own.get("target.type").lower(), own.get("format")
    unit = _PER_SECOND.get(own.get("unix.precision", default="milliseconds"))
    if not name or unit is None or target not in ("string", "unix", "date", "time", "timestamp"):
        return False
    if pattern and target != "string":  # It is read from a text.
        found.date_formats[name] = pattern
        return target in ("date", "timestamp")
    value = found.expression(name)
    micros = f"({value}::varchar::hugeint * 1000000 // {unit})::bigint"
    in_utc = f"{value}::varchar::timestamptz at time zone 'UTC'"
    moment = f"case when typeof({value}) = 'BIGINT' then make_timestamp({micros}) else {in_utc} end"
    forms = {
        "unix": f"(epoch_us({moment})::hugeint * {unit} // 1000000)::bigint",
        "date": f"({moment})::date",
        "time": f"({moment})::time",
    }
    found.compute(name, forms.get(target, moment))
    found.date_formats |= {name: pattern} if pattern else {}
    return target != "string" or bool(pattern)
