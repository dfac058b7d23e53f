"""Plans a backfill or a repair of a serial source."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.sink import Sink
from ismstream.databases.schema import Table
from ismstream.databases.values.canonical import key_texts
from ismstream.model.columns import SERIAL, columns_of, make_table, match_name, read_serial
from ismstream.model.counted import counted
from ismstream.model.errors import BadRow, NoSuchTable, WrongCall
from ismstream.model.expressions import Evaluator
from ismstream.model.handlers import Period
from ismstream.model.table_changes import TEXT
from ismstream.operations.backfill.plan import Planning
from ismstream.operations.verify.columns import ComparedTable
from ismstream.operations.verify.comparison import Outcome
from ismstream.operations.verify.delivered import Delivered, Span, without
from ismstream.operations.verify.sharing import shares_table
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
        """All that lies behind the position, less what an operator has skipped."""
        found: dict[PeriodView, Span] = {}
        for span in (spans := self._spans(sink, 0)):
            whole = found.get(span.view, span)
            found[span.view] = Span(span.view, min(whole.after, span.after), max(whole.upto, span.upto))
        earlier = [span for view, span in sorted(found.items(), key=lambda one: one[0].period)]
        view, serial = self._source.view, self._position.serial
        now = Span(view, found[view].after if view in found else serial, serial)
        first, *others = [*(span for span in earlier if span.view.period < view.period), now]
        return without([replace(first, after=BEFORE_ALL), *others], [span for span in spans if span.given_up])

    def _copied(self, config: Sink) -> dict[str, str | None]:
        written = {} if config.handler else config.written(self._names)
        return {target: match_name(text, self._names) for target, text in written.items()}

    def _can_overwrite(self, member: TableSink, spans: Sequence[Span]) -> bool:
        """Whether each source row has a key of its own, which the table holds once at most."""
        config, copied = member.config, self._copied(member.config)
        origins = {copied.get(match_name(name, copied) or "") for name in config.key}
        serial = match_name(self._source.reader.config.serial.rpartition(".")[2], self._names)
        if not (config.key and (serial in origins or (self._primary_key and origins >= set(self._primary_key)))):
            return False
        # Another period may have the same key.
        date = match_name(self._source.reader.config.date_column or "", self._names)
        is_apart = member.fixed_name is None or (date and date in origins) or config.operation.possible == {"insert"}
        if len({span.view for span in spans}) > 1 and not is_apart:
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

    def _table(self, member: TableSink, view: PeriodView) -> Table | None:
        if member.database.is_missing:
            return None
        with member.database.session() as session:
            return session.find_table(self._table_name(member, view))

    def _has_already(self, member: TableSink, span: Span) -> int | None:
        """None if the table does not tell."""
        if (table := self._table(member, span.view)) is None:
            return 0
        serial = match_name(self._source.reader.config.serial.rpartition(".")[2], self._names)
        column = table.column(next((new for new, old in self._copied(member.config).items() if old == serial), ""))
        is_mixed = self._position.period > 1 and member.fixed_name is not None
        if not column or column.type.kind not in ("integer", "decimal", "float") or is_mixed:
            return None
        if shares_table(self._planning.project, self._planning.state, member.config, table):
            return None
        with member.database.session() as session:
            low = f"{session.quote(column.name)} > {max(span.after, -_ALL):d}"
            high = f"{session.quote(column.name)} <= {span.upto:d}"
            return int(session.value(f"select count(*) from {table.sql} where {low} and {high}"))

    def lacks_rows(self, sink: str) -> bool:
        """Whether some were never sent to it."""
        return any(map(self._count, without(self._history(sink), self._spans(sink, None))))

    def plan(self, sink: str, *, is_named: bool) -> None:
        planning, member, spans = self._planning, self._planning.member(sink), self._history(sink)
        table = member if isinstance(member, TableSink) else None
        overwrites = bool(table and self._can_overwrite(table, spans))
        operations = table.config.operation.possible if table else {"insert"}
        key = list(table.config.key) if table and not overwrites and operations != {"insert"} else []
        spans = spans if overwrites else without(spans, self._spans(sink, None))
        if not (filled := [(span, count) for span in spans if (count := self._count(span))]):
            planning.lines.append(f"{sink}: has been given all rows up to serial {self._position.serial}.")
            return
        # Rows from before `start_after` may have come by other means, and a statement may do anything with a row.
        if not (is_named or overwrites or (planning.task.sinks[sink].lacks_history and (table or not member))):
            planning.leave_out(sink, f"{sink}: could be harmed by earlier rows, so it gets them only if it is named.")
            return
        if planning.where and not overwrites:
            cause = f"the sink {sink} has no key of each row's own, so it can only get all that it lacks"
            raise WrongCall(cause, "Leave --where out.")
        filled = [(span, count) for span, count in filled if not table or self._can_take(table, span.view, key)]
        for span, count in filled:
            part = Part("scan", [sink], rows=count, after=span.after, upto=span.upto, overwrites=overwrites, key=key)
            planning.parts.append(_in_view(part, span.view))
        if overwrites or key:
            how = "Those that it has are overwritten" if overwrites else "Those with a newer row are left out"
        elif table and (table.duplicates_ignored_by or self._lacks_all(table, [span for span, _ in filled])):
            how = "It has none of them"
        else:
            how = "They come after newer ones, and any that it has by other means it then has twice"
        amount = f"{'up to ' * bool(planning.where)}{counted(sum(count for _, count in filled), 'row')}"
        planning.lines += [f"{sink}: gets {amount}, up to serial {one.upto}. {how}." for one, _ in filled[-1:]]
        if key and not operations <= {"upsert", "delete"}:
            repair = f"`ismstream verify {planning.task.service} --repair`"
            planning.leave_out(sink, f"{sink}: a newer row may have needed one that is left out, so then run {repair}.")

    def _can_take(self, member: TableSink, view: PeriodView, key: list[str]) -> bool:
        if key and view != self._source.view:
            why = "they would replace newer ones"
        elif not (member.config.create or self._table(member, view)):
            why = f"the table {self._table_name(member, view)} is not there"
        else:
            return True
        self._planning.leave_out(member.name, f"{member.name}: gets no rows of {view.date}, since {why}.")
        return False

    def _lacks_all(self, member: TableSink, spans: Sequence[Span]) -> bool:
        """Raises if it has some, but for late rows, which are passed over. False if that cannot be told."""
        planning, task, counts = self._planning, self._planning.task, [self._has_already(member, one) for one in spans]
        entries = planning.state.ledger.entries(task.id, task.sinks[member.name].joined_after + 1, _ALL, behind=True)
        if (had := sum(filter(None, counts))) and had > sum(entry.row_count for entry in entries if entry.late):
            raise WrongCall(
                f"the table of the sink {member.name} has {counted(had, 'row')} with serials up to {spans[-1].upto} "
                "from elsewhere, and would have them twice",
                "Delete them, or give the sink a `key` with a unique index.",
            )
        return None not in counts


def plan_repair(planning: Planning, sink: TableSink, subject: ComparedTable, outcome: Outcome, serial: int) -> None:
    """The rows were compared up to `serial`."""
    name, found, key = subject.destination.table.name, subject.comparison, subject.repair_key
    if not key:
        planning.leave_out(sink.name, f"{sink.name}: {name} has neither a unique key nor a serial of its own to go by.")
        return
    if subject.refused and outcome.counts.keys() - {"missing"}:  # Their earlier copies look extra or changed.
        cause = f"{counted(subject.refused, 'source row')} cannot be written now, and may have a copy there"
        planning.leave_out(sink.name, f"{sink.name}: {name} is not repaired, since {cause}.")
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
        f"{sink.name}: {name} gets {counted(missing, 'row')}, has {changed:,} corrected and loses {extra:,}."
    )


def _serial(text: str | None) -> str | None:
    with suppress(BadRow):
        return str(read_serial(text))
    return None
