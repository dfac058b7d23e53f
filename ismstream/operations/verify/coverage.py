"""The source rows that `verify` has not compared, and why."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ismstream.jobs.requests import has_producer
from ismstream.model.clock import wall_clock
from ismstream.model.errors import NoSuchTable
from ismstream.operations.verify.delivered import backfilled, has_history
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import BEFORE_ALL, PeriodView, SerialReader
from ismstream.producers.sources.serial.start import begun, first_position
from ismstream.state.records import Task
from ismstream.state.store import State

_ALL = 2**62


@dataclass(frozen=True)
class Uncovered:
    rows: int
    reason: str
    absent: bool  # They are not in the target, are not on their way, and nobody chose that.


def count_rows(source: SerialReader, view: PeriodView, after: int, upto: int | None = None) -> int:
    with suppress(NoSuchTable):
        return source.count(view, after, _ALL, upto) or 0
    return 0


def _next_position(source: SerialReader, periods: Periods, state: State, task: Task, block: int) -> SerialPosition:
    for entry in state.ledger.entries(task.id, block + 1, task.last_block):
        if entry.late is None and not entry.void:
            return SerialPosition(entry.period, entry.date, entry.after)
    return SerialPosition.of(task.position) if task.position else first_position(source, periods)


def outside_blocks(source: SerialReader, state: State, task: Task, sink: str, block: int) -> Iterator[Uncovered]:
    """The rows before a sink's first block and after the one that it has reached, and those without a serial."""
    periods, config = Periods(source, wall_clock), source.config
    position = _next_position(source, periods, state, task, block)
    view = source.view(position.period, position.date)
    with suppress(NoSuchTable):
        position = begun(source, view, position)
    joined = task.sinks[sink].joined_after if sink in task.sinks else 0
    first = _next_position(source, periods, state, task, joined)
    is_filled = sink in task.sinks and has_history(task, sink, backfilled(state, task, sink, block))
    if (first.period == position.period or not periods.in_place) and not is_filled:
        is_chosen = bool(joined or config.given("start_after") or first.serial > 0)
        start = replace(first, serial=min(first.serial, position.serial)) if first.period == position.period else first
        count = count_rows(source, source.view(start.period, start.date), BEFORE_ALL, start.serial)
        yield Uncovered(count, f"up to serial {start.serial}, after which the sink began", not is_chosen)

    waiting = count_rows(source, view, position.serial)
    later = {
        (one.table, source.filters_by_date and one.date): one
        for one in periods.later_views(position, periods.system_date())
    }
    later.pop((view.table, source.filters_by_date and view.date), None)
    waiting += sum(count_rows(source, one, BEFORE_ALL) for one in later.values())
    unnumbered = 0
    with suppress(NoSuchTable), source.open(view, None) as reading:
        query = reading.relation.select("count(*)", f"where {reading.session.quote(reading.serial.name)} is null")
        unnumbered = int(reading.session.value(query.sql, *query.parameters))
    if config.auto_serial:
        waiting, unnumbered = waiting + unnumbered, 0
    yield Uncovered(unnumbered, f"with NULL in {config.serial}, which are never delivered", True)
    is_moving = has_producer(task) and task.mode == "running" and not task.problems
    yield Uncovered(
        waiting, "on their way" if is_moving else "not delivered yet, and the service is not running", not is_moving
    )
