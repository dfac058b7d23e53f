"""The conversions that are known to keep a value's meaning. Any other is refused."""

from ismstream.model.columns import ColumnType

# These hold whatever was put into them, so each value is parsed and judged alone.
_TEXTS = {"text", "enum", "json", "binary", "other", "any"}
_NUMBERS = {"boolean", "integer", "decimal", "float", "money"}
_MOMENTS = {"date", "timestamp", "timestamptz"}
_SPANS = {"time", "interval"}
_ALL = {*_NUMBERS, *_MOMENTS, *_SPANS, "uuid", "array", "bits"}
_TAKES = {
    **dict.fromkeys(_NUMBERS, _NUMBERS),
    **dict.fromkeys(_MOMENTS, _MOMENTS | {"integer", "decimal"}),  # as in 20240131
    **dict.fromkeys(_SPANS, _SPANS),
    **dict.fromkeys(("text", "enum", "other", "any"), _ALL),
    "binary": _ALL - {"bits"},
    "uuid": {"uuid"},
    "json": _NUMBERS - {"money"} | {"array"},
    "array": {"array"},
    "bits": {"bits", "boolean"},
}


def is_bit_field(type_: ColumnType) -> bool:
    """MySQL's BIT, which is a number and a string of bits at once."""
    return type_.dialect == "mysql" and type_.native.startswith("bit")


def family(type_: ColumnType) -> str:
    """The kind, with two of PostgreSQL's types told apart from its other ones."""
    if type_.dialect == "postgresql" and type_.kind == "other":
        if type_.native == "money":
            return "money"
        if type_.native.partition("(")[0] in ("bit", '"bit"', "bit varying"):
            return "bits"
    return type_.kind


def converts(source: ColumnType, target: ColumnType) -> bool:
    given, wanted = family(source), family(target)
    if given in _TEXTS or source.dialect == "sqlite":  # Its declared types promise nothing.
        return True
    as_bits = (is_bit_field(source) and wanted == "bits") or (is_bit_field(target) and given == "bits")
    return as_bits or given in _TAKES[wanted]
