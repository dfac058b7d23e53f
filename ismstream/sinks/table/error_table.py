"""The error mapping: a table of the user's that gets a row for each dead letter, in the block's transaction."""

import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Database
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.databases.values.fit import fit, target_columns
from ismstream.databases.writer import Destination
from ismstream.model.columns import TABLE, ColumnType, as_dicts, columns_of, make_table, match_name, type_of
from ismstream.model.dates import fill_date
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.expressions import Evaluator
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.delivery import Delivery
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter

log = logging.getLogger("ismstream")
_NAME, _TEXT = ColumnType("text", 100), ColumnType("text")
_FACTS = {
    "error_service": _NAME,
    "error_sink": _NAME,
    "error_block": ColumnType("integer", 64),
    "error_serial": _NAME,
    "error_reason": _TEXT,
    "error_row": _TEXT,
    "error_time": ColumnType("timestamptz"),
}


class ErrorTable:
    def __init__(self, project: Project, service: str, sink: str, database: Database) -> None:
        config = project.services[service].sinks[sink].errors
        assert config is not None
        self._config = config
        self._service = service
        self._has_changes = project.services[service].source.has_changes
        self._setting = f"sinks.{sink}.errors"
        self._database = database
        self._evaluator = Evaluator(project.services[service].source.timezone)
        self._table: Table | None = None

    def _rows(self, source: pa.Table, letters: Sequence[DeadLetter]) -> pa.Table:
        # Of a log's changes `source` has only the serials, so their values come from the letters.
        rows = (
            [{TABLE: one.table} | as_dicts(row_of(one))[0] for one in letters]
            if self._has_changes
            else as_dicts(source)
        )
        facts = [
            (
                *(self._service, letter.sink, letter.block, str(letter.serial), letter.reason),
                *(json.dumps(row, ensure_ascii=False), datetime.fromtimestamp(letter.failed_at, UTC)),
            )
            for letter, row in zip(letters, rows, strict=True)
        ]
        own = [
            (name, type_, pa.array([fact[at] for fact in facts], type_.arrow))
            for at, (name, type_) in enumerate(_FACTS.items())
        ]
        if self._config.columns is None:
            return make_table(own)
        inputs = make_table([*own, *(column for column in columns_of(source) if column[0].lower() not in _FACTS)])
        given = {name: (type_, array) for name, type_, array in columns_of(inputs)}
        copied = {name: match_name(text, given) for name, text in self._config.columns.items()}
        expressions = {
            name: self._evaluator.parse(f"{self._setting}.columns.{name}", text)
            for name, text in self._config.columns.items()
            if copied[name] is None
        }
        _, results = self._evaluator.run(inputs, None, expressions)
        computed = {name: (type_, array) for name, type_, array in columns_of(results)}
        return make_table((name, *(given[origin] if origin else computed[name])) for name, origin in copied.items())

    def find(self, session: Session, name: str, source: pa.Table) -> Table | None:
        """None if it is still to be created."""
        rows, table = self._rows(source[:0], []), session.find_table(name)
        if table is None and not self._config.create:
            return session.table(name, f"Create it, or set `create: true` in {self._setting}.")
        if table is not None:
            if table.unsafe:
                raise Misconfigured(f"the table {name} cannot take a block whole or not at all: {table.unsafe}")
            target_columns(rows.column_names, table)
        return table

    def prepare(self, delivery: Delivery) -> None:
        """Before the transaction, in which no table can be created."""
        name, source = fill_date(self._config.table, delivery.period.date), delivery.routed.source
        if self._table is None or self._table.name != name:
            with self._database.session() as session:
                self._table = self.find(session, name, source)
                if self._table is None:
                    columns = [(field.name, type_of(field)) for field in self._rows(source[:0], []).schema]
                    self._table = session.create_table(name, columns)
                    log.info("%s: created the table %s in %s", self._service, name, self._database.name)

    @property
    def name(self) -> str:
        assert self._table is not None
        return self._table.sql

    def write(self, session: Session, delivery: Delivery, letter_note: DeadLetterNote) -> None:
        assert self._table is not None
        try:
            rows = self._rows(
                delivery.routed.source.take(list(letter_note.letters)), list(letter_note.letters.values())
            )
            fitted, rejected = fit(rows, self._table, self._database.kind, (), self._database.session)
            if rejected:
                raise BadRow(str(rejected[min(rejected)]))
            self._database.writer(session, Destination(self._table), fitted).write(["insert"] * rows.num_rows)
        except BadRow as error:
            raise Misconfigured(
                f"the error table {self._table.name} does not take a dead letter: {error.cause}",
                f"Change the table or {self._setting}.columns.",
            ) from None
