"""Any database that SQLAlchemy has a dialect for. Its catalog, type names and paging come from that dialect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import CompileError, DBAPIError

from ismstream.databases.generic.dbapi import DbapiSession
from ismstream.databases.generic.values import MOMENTS
from ismstream.databases.schema import Column, Index, Query, Table
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.errors import Misconfigured

_KINDS: dict[type[Any], ColumnType] = {
    sa.Boolean: ColumnType("boolean"), sa.BigInteger: ColumnType("integer", 64),
    sa.SmallInteger: ColumnType("integer", 16), sa.Integer: ColumnType("integer", 64), sa.REAL: ColumnType("float", 32),
    sa.Float: ColumnType("float", 64), sa.Numeric: ColumnType("decimal"), sa.Enum: ColumnType("other"),
    sa.String: ColumnType("text"), sa.LargeBinary: ColumnType("binary"), sa.BINARY: ColumnType("binary"),
    sa.VARBINARY: ColumnType("binary"), sa.DateTime: ColumnType("timestamp"), sa.Date: ColumnType("date"),
    sa.Time: ColumnType("time"), sa.Uuid: ColumnType("uuid"), sa.JSON: ColumnType("json"),
}  # fmt: skip
_DECLARED: dict[Kind, sa.types.TypeEngine[Any]] = {
    "boolean": sa.Boolean(), "integer": sa.BigInteger(), "float": sa.Double(), "binary": sa.LargeBinary(),
    "date": sa.Date(), "timestamp": sa.DateTime(), "timestamptz": sa.DateTime(timezone=True), "decimal": sa.Numeric(),
}  # fmt: skip
_LIMIT, _KEY_CHARACTERS = 987654321, 200


class PlainSession(DbapiSession):
    dialect = "plain"

    @property
    def _dialect(self) -> sa.Dialect:
        return self.server.engine.dialect

    def _compiled(self, clause: sa.ClauseElement) -> str:
        return " ".join(str(clause.compile(dialect=self._dialect, compile_kwargs={"literal_binds": True})).split())

    @cached_property
    def paging(self) -> str:  # type: ignore[override]
        probe: sa.Select[Any] = sa.select(sa.literal_column("{what}")).select_from(sa.text("{rest}")).limit(_LIMIT)
        form = self._compiled(probe).replace(str(_LIMIT), "{limit}")
        if not all(form.count(part) == 1 for part in ("{what}", "{rest}", "{limit}")):
            raise Misconfigured(f"{self.server.name} has no plain way to limit a query, so it cannot be a source")
        return form

    def quote(self, name: str) -> str:
        preparer = self._dialect.identifier_preparer
        return (
            preparer.initial_quote + name.replace(preparer.final_quote, preparer.final_quote * 2) + preparer.final_quote
        )

    def stored_name(self, name: str) -> str:
        return str(self._dialect.denormalize_name(name)) if self._dialect.requires_name_normalize else name

    def _reflected_name(self, name: str) -> str:
        return self._dialect.normalize_name(name) if self._dialect.requires_name_normalize else name

    @contextmanager
    def _catalog(self) -> Iterator[sa.Inspector]:
        with self.errors():
            try:
                yield sa.inspect(self.server.engine)
            except DBAPIError as error:
                raise error.orig or error from None

    def table_names(self) -> list[str]:
        with self._catalog() as catalog:
            return list(map(self.stored_name, catalog.get_table_names()))

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        with self._catalog() as catalog:
            places = [one for one in catalog.get_schema_names() if one.lower() == schema.lower()] if schema else [None]
            return [
                (self.stored_name(place) if place else "", self.stored_name(table))
                for place in places
                for table in catalog.get_table_names(place) + catalog.get_view_names(place)
                if table.casefold() == name.casefold()
            ]

    def _reflected(self, schema: str, bare_name: str) -> tuple[str, str | None]:
        return self._reflected_name(bare_name), self._reflected_name(schema) if schema else None

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        with self._catalog() as catalog:
            entries = catalog.get_columns(*self._reflected(schema, bare_name))
        columns = [
            Column(
                self.stored_name(entry["name"]),
                self._type(entry["type"]),
                entry["nullable"],
                entry["default"] is not None or entry.get("autoincrement") is True,
                "computed" in entry,
            )
            for entry in entries
        ]
        sql = ".".join(map(self.quote, filter(None, (schema, bare_name))))
        return Table(name, sql, schema, bare_name, {column.name: column for column in columns})

    def _type(self, reflected: sa.types.TypeEngine[Any]) -> ColumnType:
        type_ = next((type_ for base, type_ in _KINDS.items() if isinstance(reflected, base)), ColumnType("other"))
        size, digits = getattr(reflected, "length", None), getattr(reflected, "precision", None)
        if type_.kind == "decimal" and digits:
            type_ = replace(type_, size=digits, scale=getattr(reflected, "scale", None) or 0)
        elif type_.kind in ("text", "binary"):
            type_ = replace(type_, size=size)
        elif type_.kind in ("timestamp", "time"):
            zoned: Kind = "timestamptz" if type_.kind == "timestamp" else "other"
            type_ = replace(type_, kind=zoned if getattr(reflected, "timezone", False) else type_.kind, scale=digits)
        with suppress(CompileError):  # for a type that the dialect does not know
            type_ = replace(type_, native=reflected.compile(self._dialect).lower())
        return replace(type_, dialect=self.server.engine.url.drivername)

    def indexes(self, table: Table) -> list[Index]:
        place = self._reflected(table.schema, table.bare_name)
        with self._catalog() as catalog:
            found: list[tuple[Sequence[str | None], bool, bool]] = [
                (catalog.get_pk_constraint(*place)["constrained_columns"], True, True)
            ]
            for index in catalog.get_indexes(*place):
                partial = any(option.endswith("_where") for option in index.get("dialect_options", {}))
                found.append((index["column_names"], index["unique"] and not partial, False))
            with suppress(NotImplementedError):  # for a dialect that cannot list them
                found += [(one["column_names"], True, False) for one in catalog.get_unique_constraints(*place)]
        return [
            Index(tuple(self.stored_name(name) if name else "" for name in names), unique, primary, unique)
            for names, unique, primary in found
            if names
        ]

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        def one(type_: ColumnType, keyed: bool) -> sa.types.TypeEngine[Any]:
            if type_.kind == "integer" and type_.unsigned and type_.size == 64:
                return sa.Numeric(20, 0)
            if type_.kind == "decimal" and type_.size:
                return sa.Numeric(type_.size, type_.scale)
            size = type_.size if type_.kind == "text" and type_.size else _KEY_CHARACTERS * keyed
            return _DECLARED.get(type_.kind) or (sa.Unicode(size) if size else sa.UnicodeText())

        return [
            one(type_, keyed).compile(self._dialect) + " not null" * keyed
            for type_, keyed in zip(types, in_key, strict=True)
        ]

    def result_columns(self, query: Query) -> list[Column]:
        # REAL has 64 bits in some databases.
        columns = super().result_columns(query)
        return [replace(c, type=replace(c.type, size=64, native="")) if c.type.kind == "float" else c for c in columns]

    def as_selected(self, name: str, type_: ColumnType) -> str:
        # Drivers parse JSON with floats, and have no exact Python type for an interval or for 24:00.
        has_eras = self._dialect.name == "postgresql" and type_.kind in MOMENTS  # pg8000 reads BC as AD.
        if has_eras or type_.kind in ("json", "time", "other"):
            return self._compiled(sa.cast(sa.literal_column("{}"), sa.UnicodeText())).format(name)
        return name
