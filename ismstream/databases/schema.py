"""What a database says about its tables and queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ismstream.model.columns import ColumnType, match_name
from ismstream.model.errors import Misconfigured

PAGING = "select {what} from {rest} limit {limit}"


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
    nullable: bool = True
    has_default: bool = False
    generated: bool = False  # computed by the database, which takes no value for it
    origin: tuple[str, str] | None = None  # the table and the column behind a query's column
    numbered: bool = False  # by a sequence, in the order of the inserts
    cast: str = ""  # its type without a size, to which a cast cuts nothing off
    collation: str = ""  # where that may make different texts equal
    custom: bool = False  # of a user's type, whose name may mean something else in another database
    fixed: bool = False  # An insert may give it a value, and an update may not.
    hidden: bool = False  # from `select *`
    sequence: str = ""  # that numbers it, and does not notice a value that it is given


@dataclass(frozen=True)
class Table:
    name: str
    sql: str  # the name, quoted
    schema: str
    bare_name: str
    columns: dict[str, Column]
    unsafe: str | None = None  # why a rollback would not undo a write
    is_view: bool = False
    rewritten: bool = False  # A view or a rule turns a statement into others.
    row_security: bool = False  # whether policies apply to this user
    name_bytes: int | None = None  # at which the database cuts a column's name
    definition: object = None  # changes when a column or a rule does

    def column(self, name: str) -> Column | None:
        stored = name.encode()[: self.name_bytes].decode(errors="ignore") if self.name_bytes else name
        return self.columns.get(match_name(stored, self.columns) or "")


@dataclass(frozen=True)
class Index:
    columns: tuple[str, ...]
    unique: bool  # over whole values, in all rows, at all times
    primary: bool
    restricts: bool  # whether it can refuse a row


@dataclass(frozen=True)
class Query:
    sql: str
    parameters: Sequence[object] = ()
    table: Table | None = None  # if it selects just that


@dataclass(frozen=True)
class Relation:
    """A query whose result can be selected from."""

    query: Query
    columns: tuple[Column, ...]
    aliases: str = ""  # quoted names for all columns, where the query repeats a name
    repeated: frozenset[str] = frozenset()
    paging: str = PAGING

    def select(self, what: str, rest: str = "", *parameters: object, limit: int | None = None) -> Query:
        head = f"with ismstream_q ({self.aliases}) as ({self.query.sql}) " if self.aliases else ""
        origin = "ismstream_q" if self.aliases else f"({self.query.sql}) ismstream_q"
        form = "select {what} from {rest}" if limit is None else self.paging
        sql = form.format(what=what, rest=f"{origin} {rest}", limit=limit)
        return Query(head + sql, [*self.query.parameters, *parameters])

    def column(self, name: str) -> Column | None:
        found = match_name(name, [column.name for column in self.columns])
        return next((column for column in self.columns if column.name == found), None)

    def named(self, name: str, setting: str) -> Column:
        """The column that a setting names."""
        column = self.column(name.rpartition(".")[2] if self.column(name) is None else name)
        if column is None:
            names = ", ".join(column.name for column in self.columns)
            raise Misconfigured(f"the source has no column {name}; it has {names}", f"Correct `{setting}`.")
        if column.name in self.repeated:
            raise Misconfigured(
                f"the query has several columns named {name}, so `{setting}` could mean either",
                "Give all but one of them another name with AS.",
            )
        return column


def with_unique_names(columns: Sequence[Column], *, fold: bool) -> list[Column]:
    """Call a second `id` of a join `id_2`. With `fold`, names that differ only in case are the same."""
    key = str.casefold if fold else str
    given, taken, unique = {key(column.name) for column in columns}, set(), []
    for column in columns:
        name, count = column.name, 1
        while key(name) in taken or (count > 1 and key(name) in given):
            count += 1
            name = f"{column.name}_{count}"
        taken.add(key(name))
        unique.append(column if count == 1 else replace(column, name=name))
    return unique


def spellings(name: str) -> list[tuple[str | None, str]]:
    """The schema and table that a name can mean, the likelier first. Quotes keep a dot in a name."""

    def bare(part: str) -> str:
        quote = part[:1]
        quoted = len(part) > 2 and quote in '"`' and part.endswith(quote)
        return part[1:-1].replace(quote * 2, quote) if quoted else part

    dots = [at for at, sign in enumerate(name) if sign == "." and not (name[:at].count('"') + name[:at].count("`")) % 2]
    qualified: list[tuple[str | None, str]] = [(bare(name[:at]), bare(name[at + 1 :])) for at in dots[:1]]
    return [*qualified, (None, bare(name))]
