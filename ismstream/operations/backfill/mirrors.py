"""A mirror's table as a plan sees it: whether its rows can be traced to the source, and which are not there."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Query, Table
from ismstream.databases.values.canonical import keys_not_in
from ismstream.databases.values.fit import converted
from ismstream.model.allowance import Allowance
from ismstream.model.columns import columns_of, from_text, make_table, match_name, type_of
from ismstream.model.table_changes import own_names, serials_of
from ismstream.operations.backfill.plan import Planning
from ismstream.operations.current_tables import CurrentTables
from ismstream.operations.verify.sharing import shares_table
from ismstream.processors.routing import Router
from ismstream.producers.privacy import Privacy
from ismstream.sinks.table.mirror.sink import MirrorSink

_KEYS_AT_ONCE = 2000
_BUDGET = 2**20


class MirroredTable:
    def __init__(self, planning: Planning, mirror: MirrorSink, tables: CurrentTables, label: str) -> None:
        self.info = tables.infos[label]
        self.config = mirror.config.for_table(self.info)
        self._planning = planning
        self._mirror = mirror
        self._tables = tables
        self._service = planning.project.services[planning.task.service]
        with closing(tables.rows(label)) as rows:
            self._blank = next(rows)

    @cached_property
    def table(self) -> Table | None:
        if self._mirror.database.is_missing:
            return None
        with self._mirror.database.session() as session:
            return session.find_table(self._mirror.table_name(self.info))

    @cached_property
    def count(self) -> int:
        if self.table is None:
            return 0
        with self._mirror.database.session() as session:
            return int(session.value(f"select count(*) from {self.table.sql}"))

    @cached_property
    def is_shared(self) -> bool:
        planning = self._planning
        return self.table is not None and shares_table(
            planning.project, planning.state, self._mirror.config, self.table
        )

    @property
    def has_key(self) -> bool:
        """After the sink's mapping, so that a row which comes twice is there once."""
        config, names = self.config, own_names(self._blank)
        copied = {match_name(text, names) for text in config.written(names).values()}
        return bool(self.info.key and (config.key or copied >= set(self.info.key)))

    def cannot_be_emptied(self) -> str | None:
        if self.is_shared:
            return "another sink shares its table"
        if self.table is None or not self.count:
            return None
        with self._mirror.database.session() as session:
            is_replica = not (self.info.is_polled or session.cannot_be_replica())
            if session.ties(self.table) != "none" and not (is_replica and session.replica_ties(self.table) == "none"):
                return "its foreign keys or triggers would act if it were emptied"
        return None

    @property
    def is_filtered(self) -> bool:
        return bool(self.config.where)

    @property
    def can_find_rows(self) -> bool:
        privacy = Privacy(self._service.source)
        return bool(self.info.key) and not any(privacy.hides(self.info, name) for name in self.info.key)

    @cached_property
    def key_origins(self) -> dict[str, str] | None:
        """For each column of the source's key, the table's that copies it. None unless they are the table's key."""
        config, names = self.config, own_names(self._blank)
        changed = [*config.date_formats, *config.functions]
        copies = {target: match_name(text, names) for target, text in config.written(names).items()}
        key = config.key_among(list(copies)) if config.key and not config.handler else copies
        found = {copies[name]: name for name in reversed([*key]) if not match_name(name, changed)}
        if config.handler or not self.can_find_rows or (config.key and {*found} != {*self.info.key}):
            return None
        columns = {name: self.table.column(found[name]) for name in self.info.key if self.table and name in found}
        origins = {name: column.name for name, column in columns.items() if column}
        return origins if len(origins) == len(self.info.key) else None

    def as_source_keys(self, keys: pa.Table) -> pa.Table:
        """Those of the table's keys that the source's columns could hold."""
        given, columns = {name: (type_, array) for name, type_, array in columns_of(keys)}, []
        for name, theirs in (self.key_origins or {}).items():
            (type_, array), wanted = given[theirs], type_of(self._blank.field(name))
            if type_.kind != wanted.kind or (array.type != wanted.arrow and array.type != pa.string()):
                array = converted(array, type_, wanted, {})
            array = from_text(array, wanted) if array.type == pa.string() else array.cast(wanted.arrow)
            columns.append((name, wanted, array))
        keys = make_table(columns)
        for name in keys.column_names:
            keys = keys.filter(pc.is_valid(keys[name]))
        return keys

    def all_keys(self) -> Iterator[pa.Table]:
        """As the source's."""
        assert self.table is not None and self.key_origins is not None
        with self._mirror.database.session() as session:
            names = session.names(list(self.key_origins.values()))
            relation = session.describe(Query(f"select {names} from {self.table.sql}", table=self.table))
            for rows, _ in session.chunks(relation, "", (), None, _BUDGET):
                keys = self.as_source_keys(rows)
                yield from (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))

    @cached_property
    def _router(self) -> Router:
        return Router(self._service, self._planning.project.folder)

    def extra(self, keys: pa.Table) -> pa.Table:
        """Those that the source lacks, or that the sink's `where` does not take."""
        found = self._tables.with_keys(self.info.label, keys)
        if self.is_filtered and found.num_rows:
            mapped, refused = self._router.map_changes(self._mirror.name, found, Allowance())
            found = found.take(pa.array([at - 1 for at in (*serials_of(mapped).tolist(), *refused)], pa.int64()))
        return keys_not_in(keys, found.select(self.info.key))
