"""Bounded reads from a table or a query, in the order of its time and its key."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.project import Project
from ismstream.config.timestamp import TimestampSource
from ismstream.databases.keyset import Term, beyond
from ismstream.databases.schema import Column, Query, Relation
from ismstream.databases.session import Chunk, Session
from ismstream.model import sqltext
from ismstream.model.columns import ColumnType, columns_of, make_table
from ismstream.model.errors import IsmError, Misconfigured
from ismstream.model.table_changes import Numbers, TableInfo
from ismstream.producers.privacy import Privacy

TIME = "ismstream_time"
# Microseconds from 1970 to 1900 and to 9999. Outside these lie only zero dates, infinities and the like.
EARLIEST, LATEST = -2_208_988_800 * 10**6, 253_370_764_800 * 10**6


def _all(conditions: Sequence[Query]) -> Query:
    parameters = [value for condition in conditions for value in condition.parameters]
    return Query("where " + " and ".join(f"({condition.sql})" for condition in conditions), parameters)


class TimedRows:
    """On one session. Every row has the column TIME last, and a time is given as microseconds of its own clock."""

    def __init__(self, project: Project, service: str, session: Session) -> None:
        config = project.services[service].source
        assert isinstance(config, TimestampSource)
        self.session = session
        self.table = session.table(str(config.table)) if not config.query else None
        self.privacy = Privacy(config)
        if self.table:
            own = self.privacy.of_table(session, self.table)
            key = config.key or next((index.columns for index in session.indexes(self.table) if index.primary), ())
        else:
            query = sqltext.without_tail(str(config.query), session.dialect)[0]
            own = session.describe(Query(*sqltext.bind(query, session.dialect, {"TABLE_NAME": config.table})))
            self.privacy.check_query(own, config.table)
            key = config.key
        if not key:
            raise Misconfigured(f"{config.table} has no primary key", "Name its unique columns in source.key.")
        schema, name = (self.table.schema, self.table.bare_name) if self.table else ("", config.table or service)
        database = project.settings.database(config.system).address.database or ""
        self.privacy.check_key(info := TableInfo(database, schema, name, True, tuple(key), False, is_polled=True))
        self.key = [own.named(name, "key") for name in key]
        self.stamps = [own.named(name, "timestamp") for name in config.timestamp]
        self.time = Column(TIME, self._time_type())
        names = session.names([column.name for column in self.stamps])
        time = session.as_moment(f"coalesce({names})" if self.stamps[1:] else names)
        listed = f"{session.names([column.name for column in own.columns])}, {time} as {session.quote(TIME)}"
        self.relation = Relation(own.select(listed), (*own.columns, self.time), paging=own.paging)
        self.info = replace(info, key=tuple(one.name for one in self.key))

    def _time_type(self) -> ColumnType:
        first = self.stamps[0].type
        if first.is_loose:
            return replace(first, kind="text", native="text")
        for column in self.stamps:
            if column.type.kind != first.kind or first.kind not in ("timestamp", "timestamptz"):
                raise Misconfigured(
                    f"the timestamp {column.name} is of type {column.type}",
                    "Name columns of one type with a date and a time, or convert them in a query.",
                )
        return replace(first, scale=6)

    @property
    def has_zone(self) -> bool:
        return self.time.type.kind == "timestamptz"

    @contextmanager
    def reading(self) -> Iterator[None]:
        """MySQL reads an instant in the session's zone, and the connection goes on to other services."""
        session, blank = self.session, self.blank()
        session.expect(blank.select([TIME, *self.info.key]))
        try:
            yield
        finally:
            with suppress(IsmError):
                session.expect(blank.select([]))

    def blank(self) -> pa.Table:
        return make_table((one.name, one.type, pa.nulls(0, one.type.arrow)) for one in self.relation.columns)

    def _term(self, column: Column, array: pa.Array) -> Term:
        [value] = self.session.values(column.type, array)
        return Term(self.session.sortable(column), self.session.bound(column, compared=True), value)

    def _terms(self, columns: Sequence[Column], row: pa.Table) -> list[Term]:
        return [self._term(one, array) for one, (_, _, array) in zip(columns, columns_of(row), strict=True)]

    def _is(self, sign: str, time: int) -> Query:
        column, placeholder, value = self._term(
            self.time, pa.array([time], pa.timestamp("us", "UTC" if self.has_zone else None))
        )
        return Query(f"{column} {sign} {placeholder}", [value])

    def _between(self, since: int | None, before: int, after: pa.Table | None = None) -> Query:
        rest = [] if after is None else [beyond(self._terms([self.time, *self.key], after))]
        return _all([*(rest or [self._is(">=", EARLIEST if since is None else since)]), self._is("<", before)])

    def times(self, rows: pa.Table) -> Numbers:
        array = rows[TIME].combine_chunks()
        if array.type != pa.string():
            return np.asarray(array.view(pa.int64()))
        # It may be finer than a microsecond, or on a day such as 2020-00-00 or 2020-02-31, which MySQL can hold.
        days = np.asarray(pc.utf8_slice_codeunits(array, 8, 10).cast(pa.int64()))
        firsts = pc.replace_substring(pc.utf8_replace_slice(array, 8, 10, "01"), "-00-", "-01-")
        cut = pc.replace_substring_regex(firsts, r"(\.\d{6})\d+", r"\1")
        moments = cut.cast(pa.timestamp("us", "UTC" if self.has_zone else None))
        return np.asarray(np.asarray(moments.view(pa.int64())) + (days - 1) * 86_400 * 10**6)

    def latest(self, before: int = LATEST) -> int | None:
        where, relation = self._between(None, before), replace(self.relation, columns=(self.time,))
        rest = f"{where.sql} order by {self.session.quote(TIME)} desc"
        rows, _ = self.session.read(relation, rest, *where.parameters, limit=1, budget=2**20)
        return int(self.times(rows)[0]) if rows.num_rows else None

    def one_without_time(self) -> pa.Table:
        """The key of a row that no poll can find, if there is any."""
        tests = [Query(f"{self.session.quote(TIME)} is null"), self._is("<", EARLIEST), self._is(">=", LATEST)]
        where = "where " + " or ".join(test.sql for test in tests)
        values, keys = (
            [value for test in tests for value in test.parameters],
            replace(self.relation, columns=tuple(self.key)),
        )
        return self.privacy.hide(self.session.read(keys, where, *values, limit=1, budget=2**20)[0], self.info)

    def page(self, since: int | None, before: int, after: pa.Table | None, limit: int, budget: int) -> Chunk:
        """`after` has the time and the key of the last row that was read. Says whether the budget has cut it short."""
        where, order = self._between(since, before, after), map(self.session.sortable, (self.time, *self.key))
        rest = f"{where.sql} order by {', '.join(order)}"
        return self.session.read(self.relation, rest, *where.parameters, limit=limit, budget=budget)

    def count(self, since: int | None, before: int, after: pa.Table | None, limit: int) -> int:
        where = self._between(since, before, after)
        query = self.relation.select("1 as one", where.sql, *where.parameters, limit=limit)
        return int(self.session.value(f"select count(*) from ({query.sql}) counted", *query.parameters))

    def find(self, key: pa.Table) -> pa.Table:
        where = _all(
            [Query(f"{name} = {placeholder}", [value]) for name, placeholder, value in self._terms(self.key, key)]
        )
        return self.session.read(self.relation, where.sql, *where.parameters, limit=1, budget=2**30)[0]

    def in_key_order(self, after: pa.Table | None, limit: int, budget: int) -> Chunk:
        where = Query("") if after is None else _all([beyond(self._terms(self.key, after))])
        rest = f"{where.sql} order by {', '.join(map(self.session.sortable, self.key))}"
        return self.session.read(self.relation, rest, *where.parameters, limit=limit, budget=budget)

    def everything(self, limit: int | None, budget: int) -> Iterator[pa.Table]:
        order = f"order by {', '.join(map(self.session.sortable, self.key))}" * bool(limit)
        with closing(self.session.chunks(self.relation, order, (), limit, budget)) as chunks:
            yield from (rows for rows, _ in chunks)
