"""PostgreSQL's column types, to and from ours."""

from dataclasses import replace

from ismstream.model.columns import ColumnType, Kind

_PLAIN: dict[str, tuple[Kind, int | None]] = {
    "bool": ("boolean", None), "int2": ("integer", 16), "int4": ("integer", 32), "int8": ("integer", 64),
    "float4": ("float", 32), "float8": ("float", 64), "text": ("text", None), "citext": ("text", None),
    "bytea": ("binary", None), "date": ("date", None), "uuid": ("uuid", None), "json": ("json", None),
    "jsonb": ("json", None),
}  # fmt: skip
_WITH_SECONDS: dict[str, Kind] = {"time": "time", "timestamp": "timestamp", "timestamptz": "timestamptz"}
_HEADER = 4  # which a type modifier counts in


def from_catalog(name: str, modifier: int, native: str) -> ColumnType:
    base = ColumnType("other", dialect="postgresql", native=native)
    if name in _PLAIN:
        return replace(base, kind=_PLAIN[name][0], size=_PLAIN[name][1])
    if name in _WITH_SECONDS:
        return replace(base, kind=_WITH_SECONDS[name], scale=6 if modifier < 0 else modifier)
    if name == "interval":
        return replace(base, kind="interval", scale=6 if modifier & 0xFFFF == 0xFFFF else modifier & 0xFFFF)
    if name == "oid":
        return replace(base, kind="integer", size=32, unsigned=True)
    if name in ("bit", "varbit"):
        return replace(base, size=None if modifier < 0 else modifier)
    if name in ("varchar", "bpchar"):
        return replace(base, kind="text", size=None if modifier < 0 else modifier - _HEADER)
    if name == "numeric" and modifier >= 0:
        packed = modifier - _HEADER
        return replace(base, kind="decimal", size=packed >> 16, scale=((packed & 0x7FF) ^ 1024) - 1024)
    return replace(base, kind="decimal") if name == "numeric" else base


def declaration(type_: ColumnType) -> str:
    """The type for values that come from another database or from an expression."""
    match type_.kind:
        case "integer":
            bits = (type_.size or 64) + type_.unsigned
            return next(
                (n for n, b in (("smallint", 16), ("integer", 32), ("bigint", 64)) if bits <= b),
                "numeric(20)",
            )
        case "decimal":
            return f"numeric({type_.size:d}, {type_.scale or 0:d})" if type_.size else "numeric"
        case "float":
            return "real" if type_.size == 32 else "double precision"
        case "text" if type_.size:
            return f"varchar({type_.size:d})"
        case "binary":
            return "bytea"
        case "time" if type_.dialect == "mysql":
            return "interval"  # MySQL's TIME runs from -838 to 838 hours.
        case "boolean" | "date" | "time" | "timestamp" | "timestamptz" | "interval" | "uuid" | "json":
            return type_.kind
        case "array" if type_.element:
            return declaration(ColumnType(type_.element)) + "[]"
    return "text"
