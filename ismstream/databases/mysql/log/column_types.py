"""A column's type as the log has it, beside the type in the catalog."""

import re

import pyarrow as pa

from ismstream.databases.log.tables import LogColumn
from ismstream.databases.mysql.log.charsets import Charsets
from ismstream.databases.mysql.log.table_map import BINARY, SentColumn
from ismstream.databases.mysql.types import from_declaration

_SIZES = ("tiny", "", "medium", "long")
# The log does not tell these from the types that they are stored as.
_STORED_AS = {"tinyint(1)": "tinyint", "uuid": "binary(16)", "inet6": "binary(16)", "inet4": "binary(4)"}


def as_logged(sent: SentColumn, charsets: Charsets) -> LogColumn:
    """All that the log itself says about a column."""
    type_, is_binary = sent.type, sent.collation == BINARY
    collation, _, longest = ("", "", 1) if is_binary else charsets.collation(sent.collation)
    if type_ in ("char", "varchar"):
        type_ = f"{type_.replace('char', 'binary') if is_binary else type_}({sent.size // longest})"
    elif type_ == "text":
        type_ = _SIZES[sent.prefix - 1] + ("blob" if is_binary else "text")
    elif type_ in ("enum", "set"):
        labels = charsets.decode(pa.array(sent.labels, pa.binary()), sent.collation).to_pylist()
        type_ += "(" + ",".join("'" + one.replace("\\", "\\\\").replace("'", "''") + "'" for one in labels) + ")"
    elif sent.size or sent.scale:
        type_ += f"({sent.size},{sent.scale})" if type_ == "decimal" else f"({sent.size or sent.scale})"
    return LogColumn(sent.name, 0, type_ + " unsigned" * (sent.unsigned and type_ != "year"), 0, collation=collation)


def _outline(declared: str) -> tuple[object, ...]:
    type_ = from_declaration(_STORED_AS.get(declared, declared))
    labels = [re.sub("[\U00010000-\U0010ffff]", "?", label) for label in type_.labels]  # as the catalog has them
    scale = None if type_.kind == "float" else type_.scale
    return "text" if type_.kind == "json" else type_.kind, type_.size, scale, type_.unsigned, labels


def is_logged_as(column: LogColumn, logged: LogColumn) -> bool:
    return _outline(column.type) == _outline(logged.type)


def keeps_values(before: str, after: str) -> bool:
    """Whether a column keeps every value, as SELECT shows it, when its type is changed."""
    old, new = from_declaration(before), from_declaration(after)
    if "json" in (old.kind, new.kind) or old.kind != new.kind:
        return old.kind == new.kind
    if old.labels or new.labels:
        return new.labels[: len(old.labels)] == old.labels
    names = [re.split(r"\W", declared)[0] for declared in (before, after)]
    if old.kind == "integer" and all(name.endswith("int") for name in names):
        spare = (new.size or 0) - (old.size or 0)
        return spare >= 0 if old.unsigned == new.unsigned else spare > 0 and old.unsigned
    if old.kind in ("text", "binary") and names[1].endswith(("text", "blob")):
        ranks = [_SIZES.index(name[:-4]) if name.endswith(("text", "blob")) else None for name in names]
        return (
            (old.size or 2**32) * 4 < 256 ** ((ranks[1] or 0) + 1) if ranks[0] is None else ranks[0] <= (ranks[1] or 0)
        )
    if names[0] != names[1] or old.kind == "float" or names[0] == "binary":
        return (names[0], old.size, old.scale) == (names[1], new.size, new.scale)
    scales = [type_.scale or 0 for type_ in (old, new)]
    has_room = (new.size or 0) - scales[1] >= (old.size or 0) - scales[0] or not old.size
    return has_room and scales[1] >= scales[0] and old.unsigned >= new.unsigned
