"""Plans a backfill or a repair of a log or a timestamp source."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import pyarrow as pa

from ismstream.jobs.requests import has_producer
from ismstream.model.counted import counted
from ismstream.model.errors import WrongCall
from ismstream.model.expressions import Evaluator
from ismstream.operations.backfill.mirrors import MirroredTable
from ismstream.operations.backfill.plan import Planning
from ismstream.operations.current_tables import CurrentTables, current_tables
from ismstream.operations.verify.comparison import Comparison, Outcome
from ismstream.producers.sources.log.administration import source_database, stored
from ismstream.producers.sources.log.contract import open_log
from ismstream.producers.sources.log.position import Offset
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.state.backfills import Part
from ismstream.state.records import SOURCE


def has_gap(planning: Planning) -> bool:
    task, project = planning.task, planning.project
    if task.position is None or (known := stored(planning.state, task)) is None:
        return False
    with (
        source_database(project, task.service, planning.databases).session() as session,
        closing(open_log(project, task.service, lambda: session)) as log,
    ):
        found = log.has_gap(known, Offset.of(task.position.offset))
    # A running producer moves the slot beyond the position that was read a moment ago.
    now = planning.state.tasks.get(task.service)
    return found and now.position == task.position and (now.has_failed(SOURCE) or not has_producer(now))


def plan_position(planning: Planning, sinks: list[str]) -> None:
    task = planning.task
    assert task.position is not None
    if (applied := min(task.applied(sinks))) < task.last_block:
        raise WrongCall(
            f"the log has a gap, and blocks {applied + 1} to {task.last_block} from before it are still to be applied",
            f"Let `ismstream run` apply them, or give a lost one up with `ismstream task skip {task.service} BLOCK`.",
        )
    planning.parts.append(Part("position", sinks, after=Offset.of(task.position.offset).gaps))
    planning.lines.append("The log has a gap, so the service goes on from a new position.")


def plan_backfill(planning: Planning, sinks: Sequence[str], names: Sequence[str], *, after_gap: bool) -> None:
    project, service = planning.project, planning.task.service
    members = {sink: planning.member(sink) for sink in sinks}
    with source_database(project, service, planning.databases).session() as source:
        tables = current_tables(project, service, source, names)
        for label, info in tables.infos.items():
            planning.progress(f"counting {label}", None)
            if label in tables.refusals:
                for sink in sinks:
                    planning.leave_out(sink, f"{sink}: {label} is left out: {tables.refusals[label]}")
                continue
            _check_where(planning, tables, label)
            count, takers = tables.count(label), dict[bool, list[str]]()
            for sink, member in members.items():
                mirrored = MirroredTable(planning, member, tables, label) if isinstance(member, MirrorSink) else None
                line = f"{sink}: gets {'up to ' * bool(planning.where)}{counted(count, 'row')} of {label}"
                if mirrored is None or not mirrored.config.is_mirror:
                    planning.lines.append(f"{line}, {'even if it has had them' if info.key else 'after a truncate'}.")
                    takers.setdefault(not info.key, []).append(sink)
                elif (replaces := _plan_deletes(planning, sink, mirrored, line, after_gap)) is not None:
                    takers.setdefault(replaces, []).append(sink)
            planning.parts += [Part("replace" if new else "scan", own, label, count) for new, own in takers.items()]


def _check_where(planning: Planning, tables: CurrentTables, label: str) -> None:
    if not planning.where:
        return
    if not tables.infos[label].key:
        raise WrongCall(f"{label} has no key, so it can only be read whole", "Leave --where out, or name a --table.")
    evaluator = Evaluator(planning.project.services[planning.task.service].source.timezone)
    for rows in tables.rows(label, 100):
        evaluator.run(rows, evaluator.parse("--where", planning.where), {})


def _plan_deletes(planning: Planning, sink: str, mirrored: MirroredTable, line: str, after_gap: bool) -> bool | None:
    """Says whether the table must be emptied instead. None if it can get no rows."""
    label, count = mirrored.info.label, mirrored.count
    if planning.where and not mirrored.has_key:
        raise WrongCall(f"the sink {sink} has no key for {label}, so it can only get it whole", "Leave --where out.")
    deletes = bool(count) and not (planning.where or mirrored.is_shared)
    if not mirrored.has_key or (deletes and mirrored.key_origins is None):
        if why := mirrored.cannot_be_emptied():
            planning.leave_out(sink, f"{sink}: {label} is left out, since no key leads to the source and {why}.")
            return None
        planning.lines.append(
            f"{line}, in place of the {counted(count, 'row')} that it has: no key leads to the source."
        )
        planning.deleted += count
        return True
    if not deletes:
        planning.lines.append(f"{line}. Nothing is deleted{', since the table is shared' * mirrored.is_shared}.")
        return False
    extra = seen = 0

    def candidates() -> Iterator[pa.Table]:
        """Until the new position is taken, any further row may go from the source unseen."""
        nonlocal extra, seen
        for keys in mirrored.all_keys():
            own = mirrored.extra(keys)
            extra, seen = extra + len(own), seen + len(keys)
            planning.progress(f"{sink}: looking for the rows of {label} at the source", min(1, seen / count))
            yield keys if after_gap else own

    chunks, keys = planning.store_keys(candidates())
    if keys:
        planning.parts.append(Part("keys", [sink], label, keys, chunks, "update" if mirrored.is_filtered else None))
    planning.deleted += extra
    planning.lines.append(f"{line}: about {seen - extra:,} are overwritten, and {extra:,} of its own are deleted.")
    if seen < count:
        planning.leave_out(sink, f"{sink}: {counted(count - seen, 'row')} stay, with keys that {label} cannot hold.")
    return False


def plan_repair(
    planning: Planning,
    mirror: MirrorSink,
    tables: CurrentTables,
    label: str,
    outcome: Outcome,
    found: Comparison | None,
) -> None:
    """`found` is None if the table is not there."""
    mirrored, sink = MirroredTable(planning, mirror, tables, label), mirror.name
    missing, extra, changed = (outcome.counts.get(kind, 0) for kind in ("missing", "extra", "changed"))
    needs_emptying = not mirrored.has_key or (extra and mirrored.key_origins is None)
    if why := (needs_emptying or (extra and mirrored.is_shared)) and mirrored.cannot_be_emptied():
        planning.leave_out(sink, f"{sink}: nothing is deleted from {label}, since {why}.")
        extra = needs_emptying = 0
        if not (mirrored.has_key and missing + changed):
            return
    if needs_emptying:
        planning.parts.append(Part("replace", [sink], label, outcome.rows))
        planning.deleted += mirrored.count
        planning.lines.append(f"{sink}: {label} is emptied and filled again, since no key leads to the source.")
    elif found is None or not mirrored.can_find_rows:
        planning.parts.append(Part("scan", [sink], label, outcome.rows))
        planning.lines.append(f"{sink}: gets all {counted(outcome.rows, 'row')} of {label}.")
    else:
        chunks, extra = planning.store_keys(map(mirrored.as_source_keys, found.extra_keys() if extra else ()))
        planning.parts += [Part("keys", [sink], label, extra, chunks, "update")] * bool(extra)
        chunks, count = planning.store_keys(found.expected_keys())
        planning.parts += [Part("keys", [sink], label, count, chunks)] * bool(count)
        planning.deleted += extra
        planning.lines.append(
            f"{sink}: {label} gets {counted(missing, 'row')}, has {changed:,} corrected and loses {extra:,}."
        )
