"""Plans a backfill or a repair of a serial source."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.sink import Sink
from ismstream.databases.values.canonical import key_texts
from ismstream.model.columns import SERIAL, columns_of, make_table, match_name, read_serial
from ismstream.model.errors import BadRow, NoSuchTable, WrongCall
from ismstream.model.expressions import Evaluator
from ismstream.model.handlers import Period
from ismstream.model.table_changes import TEXT
from ismstream.operations.backfill.plan import Planning, rows_text
from ismstream.operations.verify.columns import ComparedTable, shares_table
from ismstream.operations.verify.comparison import Outcome
from ismstream.operations.verify.delivered import Delivered, Span, without
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import BEFORE_ALL, PeriodView
from ismstream.producers.sources.serial.source import SerialSource
from ismstream.sinks.checkpoint import Checkpoint
from ismstream.sinks.table.sink import TableSink
from ismstream.state.backfills import Part

_ALL = 2**62


def _in_view(part: Part, view: PeriodView) -> Part:
    return replace(part, table=view.table, period=view.period, date=view.date.isoformat())


class SerialPlanner:
    def __init__(self, planning: Planning) -> None:
        task = planning.task
        assert task.position is not None
        self._planning = planning
        self._position = position = SerialPosition.of(task.position)
        self._source = source = SerialSource(SourceContext(planning.project, task.service, planning.databases))
        source.view = source.reader.view(position.period, position.date)
        [table] = source.tables()
        self._names, self._primary_key = table.columns.column_names, table.key
        if planning.where:
            evaluator = Evaluator(source.reader.config.timezone)
            evaluator.run(table.columns, evaluator.parse("--where", planning.where), {})

    def _spans(self, sink: str, joined: int | None) -> list[Span]:
        task = self._planning.task
        every = Checkpoint(task.id, task.last_block)
        delivered = Delivered(self._source.reader, self._planning.state, task, sink, every, joined)
        return [span for span in delivered.spans if span.entry is None]

    def _history(self, sink: str) -> list[Span]:
        """All that lies behind the position, one span for each period."""
        found: dict[PeriodView, Span] = {}
        for span in self._spans(sink, 0):
            whole = found.get(span.view, span)
            found[span.view] = Span(span.view, min(whole.after, span.after), max(whole.upto, span.upto))
        earlier = [span for view, span in sorted(found.items(), key=lambda one: one[0].period)]
        view, serial = self._source.view, self._position.serial
        now = Span(view, found[view].after if view in found else serial, serial)
        first, *others = [*(span for span in earlier if span.view.period < view.period), now]
        return [replace(first, after=BEFORE_ALL), *others]

    def _copied(self, config: Sink) -> dict[str, str | None]:
        written = {} if config.handler else config.written(self._names)
        return {target: match_name(text, self._names) for target, text in written.items()}

    def _can_overwrite(self, member: TableSink) -> bool:
        """Whether each source row has a key of its own, which the table holds once at most."""
        config, copied = member.config, self._copied(member.config)
        origins = {copied.get(match_name(name, copied) or "") for name in config.key}
        serial = match_name(self._source.reader.config.serial.rpartition(".")[2], self._names)
        if not (config.key and (serial in origins or (self._primary_key and origins >= set(self._primary_key)))):
            return False
        if member.database.is_missing:
            return True
        with member.database.session() as session:
            table = session.find_table(self._table_name(member, self._source.view))
            return not table or any(map(member.destination(session, table).is_key, session.indexes(table)))

    def _table_name(self, member: TableSink, view: PeriodView) -> str:
        return member.table_name(Period(self._planning.task.service, view.date, view.period), view.table)

    def _count(self, span: Span) -> int:
        with suppress(NoSuchTable):
            return self._source.reader.count(span.view, span.after, _ALL, span.upto) or 0
        return 0

    def _has_already(self, member: TableSink, span: Span) -> int:
        serial = match_name(self._source.reader.config.serial.rpartition(".")[2], self._names)
        name = next((target for target, origin in self._copied(member.config).items() if origin == serial), "")
        if member.database.is_missing:
            return 0
        with member.database.session() as session:
            table = session.find_table(self._table_name(member, span.view))
            if not (table and (column := table.column(name)) and column.type.kind == "integer"):
                return 0
            low = f"{session.quote(column.name)} > {max(span.after, -_ALL):d}"
            high = f"{session.quote(column.name)} <= {span.upto:d}"
            return int(session.value(f"select count(*) from {table.sql} where {low} and {high}"))

    def plan(self, sink: str, *, is_chosen: bool) -> None:
        """Rows from before `start_after` may have come by other means, so a sink without a key gets none unasked."""
        planning, member = self._planning, self._planning.member(sink)
        table = member if isinstance(member, TableSink) else None
        overwrites, spans = bool(table and self._can_overwrite(table)), self._history(sink)
        replaces = table and not overwrites and table.config.operation.possible != {"insert"}
        key = list(table.config.key) if table and replaces else []
        if not overwrites:
            spans = without(spans, self._spans(sink, None))
        counted = [(span, count) for span in spans if (count := self._count(span))]
        if not counted:
            planning.lines.append(f"{sink}: has been given all rows up to serial {self._position.serial}.")
            return
        if not (is_chosen or overwrites):
            planning.leave_out(sink, f"{sink}: could get rows twice, so it gets earlier ones only if it is named.")
            return
        if planning.where and not (overwrites or key):
            raise WrongCall(f"the sink {sink} has no key, so it can only get all that it lacks", "Leave --where out.")
        if key and any(span.view != self._source.view for span, _ in counted):
            planning.leave_out(sink, f"{sink}: gets no earlier period, whose rows would replace newer ones.")
            counted = [(span, count) for span, count in counted if span.view == self._source.view]
        for span, count in counted:
            part = Part("scan", [sink], rows=count, after=span.after, upto=span.upto, overwrites=overwrites, key=key)
            planning.parts.append(_in_view(part, span.view))
        how = "Those that it has are overwritten" if overwrites else "Those with a newer row are left out"
        amount = f"{'up to ' * bool(planning.where)}{rows_text(sum(count for _, count in counted))}"
        extent = f", up to serial {counted[-1][0].upto}" if counted else ""
        planning.lines.append(f"{sink}: gets {amount}{extent}." + f" {how}." * bool(overwrites or key))
        if table and not (overwrites or key or table.duplicates_ignored_by) and len({one.view for one in spans}) == 1:
            self._refuse_repeats(table, [span for span, _ in counted])

    def _refuse_repeats(self, member: TableSink, spans: Sequence[Span]) -> None:
        """Late rows aside, which it will pass over."""
        planning, task = self._planning, self._planning.task
        if spans[0].view.period > 1 or shares_table(planning.project, member.config, member.config.table):
            return
        entries = planning.state.ledger.entries(task.id, task.sinks[member.name].joined_after + 1, _ALL, behind=True)
        had = sum(self._has_already(member, span) for span in spans)
        if had and had > sum(entry.row_count for entry in entries if entry.late):
            raise WrongCall(
                f"the table of the sink {member.name} has {rows_text(had)} with serials up to {spans[-1].upto} "
                "from elsewhere, and would have them twice",
                "Delete them, or give the sink a `key` with a unique index.",
            )


def plan_repair(planning: Planning, sink: TableSink, subject: ComparedTable, outcome: Outcome, serial: int) -> None:
    """The rows were compared up to `serial`."""
    name, found, key = subject.destination.table.name, subject.comparison, subject.repair_key
    if not key:
        planning.leave_out(sink.name, f"{sink.name}: {name} has neither a unique key nor the serial to find a row by.")
        return
    by_serial = key == [subject.serial_column] and len({span.view for span in subject.spans}) == 1
    views = {str(span.view.period).encode(): span.view for span in subject.spans}
    own = Part("keys", [sink.name], after=serial, key=[] if by_serial else key)

    def extra_keys() -> Iterator[pa.Table]:
        for keys in found.extra_keys(with_changed=key != subject.key):
            keys = keys.filter(pc.is_valid(keys[key[0]]))
            serials = [_serial(text) if by_serial else None for text, *_ in key_texts(keys)]
            yield make_table([*columns_of(keys), (SERIAL, TEXT, pa.array(serials, pa.string()))])

    sources = [(subject.spans[-1].view, extra_keys())]
    periods = groupby(found.expected_keys(), lambda keys: keys.schema.metadata[b"period"])
    for view, pieces in chain(sources, ((views[period], some) for period, some in periods)):
        chunks, count = planning.store_keys(pieces)
        planning.parts += [_in_view(replace(own, rows=count, chunks=chunks), view)] * bool(count)
    missing, extra, changed = (outcome.counts.get(kind, 0) for kind in ("missing", "extra", "changed"))
    planning.deleted += extra
    planning.lines.append(
        f"{sink.name}: {name} gets {rows_text(missing)}, has {changed:,} corrected and loses {extra:,}."
    )


def _serial(text: str | None) -> str | None:
    with suppress(BadRow):
        return str(read_serial(text))
    return None
