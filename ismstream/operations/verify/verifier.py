"""`ismstream verify`: compares the mapped source with each table target, up to the target's checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ismstream.config.project import Project, System
from ismstream.databases.pool import Databases
from ismstream.model.clock import wall_clock
from ismstream.model.errors import IsmError, WrongCall
from ismstream.operations.verify import mirror, table
from ismstream.operations.verify.coverage import outside_blocks
from ismstream.operations.verify.mirror import MirrorVerifier
from ismstream.operations.verify.table import Progress, TableVerifier
from ismstream.operations.verify.verdict import Verdict
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.state.verifications import Verified

log = logging.getLogger("ismstream")
_PATIENCE = 3600.0  # A server is silent while it makes the digests of a whole table.


class Repairs(NamedTuple):
    """Each is told of a table that differs, while its comparison is at hand."""

    of_table: table.Repair | None = None
    of_mirror: mirror.Repair | None = None


_NO_REPAIRS = Repairs()


def verify(
    project: Project,
    service: str,
    sinks: list[str],
    limit: int,
    progress: Progress = lambda *_: None,
    tables: Sequence[str] = (),
    repairs: Repairs = _NO_REPAIRS,
) -> Iterator[Verdict]:
    """`limit` is the number of rows to list for each kind of difference."""
    if project.service(service).kind == "batch":
        raise WrongCall(
            f"{service} has no serial to compare by", "`ismstream batch list --json` has each job's counts."
        )
    if (config := project.service(service).source).is_topic:
        raise WrongCall(
            f"{service} reads topics, which need no longer hold what was delivered, so it cannot be verified"
        )
    if not config.has_changes:
        config.require_serial("`verify`")
        config.refuse_tables(tables)
    project = patient(project)
    with State(project.settings) as state, closing(Databases()) as databases:
        if (task := state.existing_tasks().get(service)) is None:
            raise WrongCall(f"{service} has never run", "Start it with `ismstream run`.")
        context = TargetContext(project, service, databases)
        for sink in sinks:
            try:
                if config.has_changes:
                    verdict = _of_changes(context, state, sink, limit, progress, tables, repairs)
                else:
                    verdict = _of_rows(context, state, sink, limit, progress, repairs)
            except IsmError as error:
                # A wrong table or a refused repair says nothing about the sink.
                if not (isinstance(error, WrongCall) and (tables or repairs != _NO_REPAIRS)):
                    _keep(state, task, Verified(sink, wall_clock(), "failed", str(error)))
                raise
            if not tables or verdict.differs:
                _keep(state, task, verdict.kept(wall_clock()))
            yield verdict


def _keep(state: State, task: Task, found: Verified) -> None:
    try:
        state.verifications.store(task.id, found)
    except IsmError as error:  # Its user may only read there.
        log.warning("%s: `status` will not show this result: %s", task.service, error)


def _of_rows(
    context: TargetContext, state: State, sink: str, limit: int, progress: Progress, repairs: Repairs
) -> Verdict:
    project, service = context.project, context.name
    source, targets = SerialReader(service, project, context.databases), TableTarget.for_sinks(context, [sink])
    member = targets[0].members[sink] if targets else None
    if isinstance(member, TableSink):
        verdict, block = TableVerifier(project, state, source, targets[0], sink).run(limit, progress, repairs.of_table)
    else:
        way = "files" if (kind := context.service.sinks[sink].kind) == "file" else f"to a {kind}"
        verdict = Verdict(sink, unseen=[f"it writes {'by a statement' if member else way}"])
        [block] = state.tasks.get(service).applied([sink])
    task = state.tasks.get(service)
    outside = outside_blocks(source, state, task, sink, block)
    verdict.uncovered = [some for some in (*verdict.uncovered, *outside) if some.rows]
    verdict.error = next((problem.message for problem in task.problems.values() if problem.failed), None)
    if source.database.system.accept_row_security:
        verdict.unseen.append("accept_row_security is set, so rows that a policy hides are not counted")
    return verdict


def _of_changes(
    context: TargetContext,
    state: State,
    sink: str,
    limit: int,
    progress: Progress,
    tables: Sequence[str],
    repairs: Repairs,
) -> Verdict:
    for target in TableTarget.for_sinks(context, [sink]):
        if isinstance(member := target.members[sink], MirrorSink):
            return MirrorVerifier(context, state, member, limit, progress, repairs.of_mirror).run(tables)
    return Verdict(
        sink, unseen=["it writes files" if context.service.sinks[sink].writes_file else "it writes to a topic"]
    )


def patient(project: Project) -> Project:
    systems = {
        name: one.model_copy(update={"timeout": max(one.timeout, _PATIENCE)})
        if isinstance(one, System) and one.traits.makes_digests
        else one
        for name, one in project.settings.systems.items()
    }
    return replace(project, settings=project.settings.model_copy(update={"systems": systems}))
