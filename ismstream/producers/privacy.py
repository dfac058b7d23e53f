"""Takes a source's private columns out of its rows, or masks them, before anything stores or shows the rows."""

import base64
import hashlib
import hmac
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ismstream.config.mask import Mask
from ismstream.config.source import Source
from ismstream.databases.schema import Relation, Table
from ismstream.databases.session import Session
from ismstream.databases.values.canonical import canonical
from ismstream.databases.values.convert import converter
from ismstream.model.columns import ColumnType, columns_of, from_text, make_table, plain_name, values_hidden
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import OLD, UNCHANGED, TableInfo, info_of, with_info

HASHED = ColumnType("text", 64, dialect="hash")  # by which a column is never hashed twice
_TEXT = ColumnType("text")
_SEALED = "sealed:"


def _spellings(table: Collection[str], column: str) -> set[str]:
    """The entries that mean a column. A file's column may itself be KIND.FIELD."""
    names = {column, column.rpartition(".")[2], *(f"{name}.{column}" for name in table)}
    return set(map(plain_name, names))


def names_of(table: TableInfo | str | None) -> set[str]:
    """Those by which an entry may mean a table."""
    if isinstance(table, TableInfo):
        # A query's table has no schema of its own, and is named as the user wrote it.
        return {table.name, f"{table.schema}.{table.name}", *(() if table.schema else names_of(table.name))}
    bare = (table or "").replace('"', "").replace("`", "")
    return {bare, bare.rpartition(".")[2]} - {""}


class Privacy:
    """One source's `omit` and `mask`. Hiding rows a second time changes nothing. Any thread may use it."""

    def __init__(self, config: Source) -> None:
        self._entries: dict[str, Mask | None] = {**config.mask, **dict.fromkeys(config.omit)}
        self._key = config.mask_key.get_secret_value().encode() if config.mask_key else b""

    def __bool__(self) -> bool:
        return bool(self._entries)

    def _entry(self, table: Collection[str], column: str) -> str | None:
        """One that omits comes first, and then one that names the table."""
        spellings = _spellings(table, column)
        found = [entry for entry in self._entries if plain_name(entry) in spellings]
        return min(found, key=lambda entry: (self._entries[entry] is not None, -len(entry)), default=None)

    def hides(self, table: TableInfo | str | None, column: str) -> bool:
        return bool(self) and self._entry(names_of(table), column) is not None

    def omits(self, table: TableInfo | str | None, column: str) -> bool:
        entry = self._entry(names_of(table), column) if self else None
        return entry is not None and self._entries[entry] is None

    def makes_text(self, table: TableInfo, column: str) -> bool:
        """Whether the column's mask makes a text of its value."""
        mask = self._entries.get(self._entry(names_of(table), column) or "")
        return bool(mask and (mask.method == "hash" or mask.keep_last))

    def check(self, tables: Iterable[tuple[TableInfo | str | None, Collection[str]]]) -> None:
        """A misspelt entry, or one whose column was renamed, would let the plain values through."""
        spellings = {
            one for table, names in tables if self for name in names for one in _spellings(names_of(table), name)
        }
        for entry, mask in self._entries.items():
            if plain_name(entry) not in spellings:
                raise Misconfigured(
                    f"source.{'omit' if mask is None else 'mask'} names {entry}, and the source has no such column",
                    "Correct the name, or remove it if the column is gone.",
                    of_columns=True,
                )

    def of_table(self, session: Session, table: Table) -> Relation:
        """A table without its omitted columns."""
        self.check([(table.name, table.columns)])
        return session.describe_table(table, partial(self.omits, table.name))

    def check_query(self, relation: Relation, table: str | None) -> None:
        self.check([(table, [column.name for column in relation.columns])])

    def hide(self, rows: pa.Table, table: TableInfo | str | None) -> pa.Table:
        if not self:
            return rows
        kept, names = [], names_of(table)
        for name, type_, array in columns_of(rows):
            entry = self._entry(names, name.removeprefix(OLD).removeprefix(UNCHANGED))
            is_ours = name.startswith("#") and not name.startswith((OLD, UNCHANGED)) and plain_name(entry or "") != name
            if entry is None or is_ours:
                kept.append((name, type_, array))
            elif mask := self._entries[entry]:
                kept.append(
                    (name, *((type_, array) if name.startswith(UNCHANGED) else self._masked(mask, type_, array)))
                )
        return make_table(kept).replace_schema_metadata(rows.schema.metadata)

    def hide_changes(self, changes: pa.Table) -> pa.Table:
        """For one table of a block of changes."""
        if not self:
            return changes
        self.check_key(info := info_of(changes))
        for old, new in info.former.items():
            if new and self.hides(info, old) and not self.hides(info, new):
                raise Misconfigured(
                    f"the private column {info.label}.{old} has been renamed to {new}",
                    "Put the new name in its place in source.omit or source.mask.",
                )
        # A masked column's type need not follow the source's.
        retyped = tuple(name for name in info.retyped if not self.hides(info, name))
        return with_info(self.hide(changes, info), replace(info, retyped=retyped))

    def check_key(self, info: TableInfo) -> None:
        for name in info.key:
            if (entry := self._entry(names_of(info), name)) and getattr(self._entries[entry], "method", "") != "hash":
                raise Misconfigured(
                    f"{name} is in the key of {info.label}, and without it no row could be told from another",
                    f"Write mask: {{{entry}: hash}}.",
                )

    def _masked(self, mask: Mask, type_: ColumnType, array: pa.Array) -> tuple[ColumnType, pa.Array]:
        if mask.method == "null":
            return type_, pa.nulls(len(array), type_.arrow)
        if mask.constant is not None:
            type_, value = _constant(mask.constant, type_)
            return type_, pc.if_else(array.is_valid(), value[0], None)
        if type_ == HASHED:
            return type_, array
        # Equal values of different types and databases have one text, so that joins still work.
        texts = canonical(array, type_).to_pylist()
        if count := mask.keep_last:
            return _TEXT, pa.array([text and _end_of(text, count) for text in texts], pa.string())
        hashes = [None if text is None else hmac.digest(self._key, text.encode(), "sha256").hex() for text in texts]
        return HASHED, pa.array(hashes, pa.string())

    def quietly(self) -> AbstractContextManager[None]:
        """Within it, no message quotes a value."""
        return values_hidden() if self else nullcontext()

    @cached_property
    def _cipher(self) -> AESSIV:
        return AESSIV(hashlib.sha256(b"position " + self._key).digest())

    def seal(self, text: str) -> str:
        """A position may hold a key whose values are hashed. The same text is always sealed alike."""
        if not self._key:
            return text
        return _SEALED + base64.b64encode(self._cipher.encrypt(text.encode(), None)).decode()

    def unseal(self, text: str) -> str:
        if not text.startswith(_SEALED):
            return text
        try:
            return self._cipher.decrypt(base64.b64decode(text.removeprefix(_SEALED)), None).decode()
        except InvalidTag:
            raise Misconfigured("source.mask_key has changed in the middle of a table", "Put it back.") from None

    def hide_each(self, tables: Mapping[str, pa.Table]) -> dict[str, pa.Table]:
        return {label: self.hide_changes(changes) for label, changes in tables.items()}


def _end_of(text: str, count: int) -> str:
    """A value that is no longer than that would not be hidden at all."""
    return text[-count:].rjust(len(text), "*") if len(text) > count else "*" * len(text)


def _constant(text: str, type_: ColumnType) -> tuple[ColumnType, pa.Array]:
    """In the column's own type if that can hold it, and else as text."""
    if type_.kind not in ("text", "enum", "any", "other", "array"):
        with suppress(ValueError):
            given = text or "0" * (type_.kind in ("integer", "decimal", "float", "boolean"))
            converter(_TEXT, type_)(given)
            return type_, from_text(pa.array([given]), type_)
    return _TEXT, pa.array([text])
