"""The order of a job's steps. Each is noted when it is done, so that a retry goes on with the next."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial

import pyarrow as pa

from ismstream.databases.pool import Databases
from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.arrived_file import ArrivedFile
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.block_splitter import BlockSplitter
from ismstream.jobs.direct import copy_files, has_copied, publish_copies
from ismstream.jobs.file_transfer import SourceFile
from ismstream.jobs.known_names import KnownNames, known_names
from ismstream.jobs.parameters import needed, of_source, of_stage, period_of
from ismstream.jobs.progress import final_counts
from ismstream.jobs.repeats import Repeats
from ismstream.jobs.rows import FileRows, QueryRows, source_table
from ismstream.jobs.sending import JobLoop, JobSender
from ismstream.jobs.source import Part
from ismstream.jobs.source_files import SourceFiles
from ismstream.jobs.target_files import TargetFiles, planned_files
from ismstream.jobs.tasks import PRE_TASKS, run_tasks
from ismstream.jobs.work_files import publish_work_files
from ismstream.kafka.cluster import Cluster
from ismstream.model.admission import Admission
from ismstream.model.clock import wall_clock
from ismstream.model.errors import BadRow, Diverged, Misconfigured, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.model.handlers import Period, table_namer
from ismstream.model.hashing import short_hash
from ismstream.model.parameters import Parameters, Value, start_of
from ismstream.sinks.block_parameters import time_text
from ismstream.sinks.ledger_check import check_against_ledger
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.jobs import MAIN_PARAMETERS
from ismstream.state.records import DELIVERED
from ismstream.tasks.runner import TaskRunner

_CHECKED_ROWS, _CHECKED_BYTES = 50_000, 4 * 2**20


class JobSteps:
    """Runs one attempt: pre tasks, source files, rows, target files, post tasks, and deletion of the sources."""

    def __init__(
        self, attempt: Attempt, cluster: Cluster, databases: Databases, open_loop: Callable[[Admission], JobLoop]
    ) -> None:
        self._attempt = attempt
        self._service = attempt.service
        self._databases = databases
        self._open_loop = open_loop
        self._runner = TaskRunner(attempt.project, attempt.job.service, databases, cluster)
        self._transfer = transfer_for(attempt.project, attempt.service.agent)
        self._sources = SourceFiles(attempt, self._transfer)
        self._repeats = Repeats(attempt)
        self._targets = TargetFiles(attempt, self._transfer)

    def run(self) -> None:
        attempt = self._attempt
        with closing(self._transfer), closing(self._runner):
            self._check_shape()
            if not attempt.job.request.arrived:
                self._load()
                self._sources.delete()
                return
            arrived = ArrivedFile(attempt, self._transfer)
            if DELIVERED not in attempt.steps:
                arrived.admit(self._try_file)
            if not arrived.is_repeat:
                self._load()
            arrived.put_away()

    def _load(self) -> None:
        attempt = self._attempt
        if DELIVERED not in attempt.steps:
            self._check_targets()
            self._pre_tasks()
            attempt.note({PRE_TASKS: attempt.job.attempts})
        ended = {"PROC_END_TIME": attempt.once(DELIVERED, self._deliver)}
        reach(Point.JOB_DELIVERED)
        if self._service.is_direct:
            plans = planned_files(attempt.steps)
            waiting = {planned["source"] for planned in plans if f"placed {planned['tag']}" not in attempt.steps}
            self._repeats.check_files([file for file in self._sources.noted if file.name in waiting])
            publish_copies(attempt, self._targets)
        else:
            publish_work_files(attempt, self._transfer, self._targets, ended)
        self._post_tasks(ended)

    def _check_targets(self) -> None:
        """An older state database begins a job again. A sink would object only after a table or a file was cleared."""
        attempt, service = self._attempt, self._service
        if service.is_direct or not (service.pre_tasks or service.file_sinks):
            return
        task = attempt.state.tasks.get(attempt.job.service)
        context = TargetContext(attempt.project, task.service, self._databases, task, attempt.state)
        for target in TableTarget.for_sinks(context, list(service.sinks)):
            try:
                found = target.checkpoints()
            except (Unavailable, Misconfigured):  # A pre task may be what makes the database.
                continue
            own = {sink: at for sink, at in found.items() if sink in target.sinks and at.task == task.id}
            check_against_ledger(context, own)

    def _try_file(self, file: SourceFile) -> None:
        if self._service.is_direct:
            return
        from ismstream.jobs.trial import Trial  # Slow to load.

        parameters = of_stage(attempt := self._attempt, "main")
        period = period_of(parameters | self._tables(parameters, None), attempt.job.number)
        rows = FileRows(attempt.project, period, self._transfer, self._known_names(period), file)
        self._read_whole(rows, Trial(attempt.project, period, self._databases, file.name).check)

    def _known_names(self, period: Period) -> KnownNames:
        while True:
            try:
                return known_names(self._attempt.project, period, self._databases)
            except Unavailable as error:
                self._attempt.progress.doing = f"waiting for the sinks; {error}"
                self._attempt.pause(1)

    def _tables(self, parameters: Parameters, sink: str | None) -> dict[str, Value]:
        project, period = self._attempt.project, period_of(parameters, self._attempt.job.number)
        source = source_table(project, period)
        configs = [
            config for name, config in self._service.sinks.items() if sink in (None, name) and config.writes_table
        ]
        names = (table_namer(config.table, config.table_handler, project.folder)(period) for config in configs)
        target = next(filter(None, names), None)
        return {"SRC_TABLE_NAME": source, "TGT_TABLE_NAME": target and target.replace("#TABLE_NAME#", source or "")}

    def _pre_tasks(self) -> None:
        """The files are not known yet, so these have the names that were asked for."""
        attempt, tasks = self._attempt, self._service.pre_tasks
        if not tasks:
            return
        common, outputs = of_stage(attempt, "pre"), dict[str | None, list[Parameters]]()
        used = needed(self._service, attempt.job.request, attempt.project.settings, "pre")
        if self._service.source.reads_files:
            with suppress(KeyError):  # The name holds a parameter of a later stage.
                common |= of_source(self._service, pattern := self._sources.pattern(common), pattern)
        for sink in {task.sink for task in tasks}:
            own: dict[str, Value] = {}
            with suppress(*[] if used & {"SRC_TABLE_NAME", "TGT_TABLE_NAME"} else [Misconfigured]):
                own = self._tables(common, sink)
            writer = next((name for name in self._service.file_sinks if sink in (None, name)), None)
            if writer and ("TGT_FILE_NAME" in used or not self._service.sinks[writer].file_handler):
                with suppress(KeyError, Misconfigured):
                    own["TGT_FILE_NAME"] = self._targets.name(writer, common | own)
            outputs[sink] = [own]
        # Within one request a block may still be landing, so only a retry can know that nothing was delivered.
        is_past = attempt.steps.get(PRE_TASKS) == attempt.job.attempts or self._has_begun()
        run_tasks(attempt, self._runner, "pre", common, outputs, is_past=is_past)

    def _shape(self) -> list[object]:
        """What the rest of a job must share with its beginning."""
        service, layouts = self._service, set[str]()
        for planned in () if service.is_direct else planned_files(self._attempt.steps):
            with suppress(KeyError, ValueError):
                layout = service.target_format(planned["sink"], planned["name"])
                layouts.add(short_hash(planned["sink"], layout.shape, layout.names_header, layout.has_totals_first))
        return [service.is_direct, sorted(service.sinks), sorted(layouts)]

    def _has_begun(self) -> bool:
        attempt, job = self._attempt, self._attempt.job
        return (
            DELIVERED in attempt.steps
            or has_copied(attempt)
            or any(attempt.state.job_blocks.committed(job.task, job.number))
        )

    def _check_shape(self) -> None:
        if self._has_begun() and self._attempt.steps.get("shape") != self._shape():
            raise Diverged(
                "the service has other sinks, or writes another format, than when the job began",
                "Put them back, or run a new job.",
            )

    def _deliver(self) -> str:
        if self._service.is_direct:
            _, files = self._plan(has_begun=has_copied(self._attempt))
            copy_files(self._attempt, files or [])
        else:
            with closing(self._open_loop(self._attempt.landing)) as loop:
                sender = JobSender(self._attempt, loop)
                parameters, files = self._plan(has_begun=sender.has_begun)
                try:
                    self._send_query(sender, parameters) if files is None else self._send_files(
                        sender, parameters, files
                    )
                except (BadRow, Misconfigured):
                    sender.drain()  # What was read before the error lands, however far the sinks had got.
                    raise
                self._attempt.progress.doing = "waiting for the sinks"
                sender.finish()
        return time_text(self._service, wall_clock())

    def _plan(self, *, has_begun: bool) -> tuple[Parameters, list[SourceFile] | None]:
        attempt = self._attempt
        if not has_begun:  # So a corrected config or handler counts.
            parameters = of_stage(attempt, "main")
            attempt.note({MAIN_PARAMETERS: parameters | self._tables(parameters, None)})
        parameters = attempt.steps[MAIN_PARAMETERS]
        files = self._sources.choose(parameters, has_begun=has_begun) if self._service.source.reads_files else None
        if not has_begun:
            self._repeats.check_files(files or [])
        self._targets.plan(parameters, files, has_begun=has_begun)
        attempt.note({"shape": self._shape()})
        return parameters, files

    def _pausing(self, tables: Generator[pa.Table]) -> Generator[pa.Table]:
        """Ends as soon as the attempt is abandoned."""
        with closing(tables):
            for rows in tables:
                yield rows
                self._attempt.pause()

    def _send_query(self, sender: JobSender, parameters: Parameters) -> None:
        attempt, table = self._attempt, parameters["SRC_TABLE_NAME"]
        rows, counted = (
            QueryRows(attempt.project, attempt.job.service, parameters),
            partial(setattr, attempt.progress, "total_rows"),
        )
        attempt.interrupt = rows.interrupt
        part = Part(None if table is None else str(table), lambda: self._pausing(rows.tables(counted)))
        sender.send(start_of(parameters).date(), [part], self._repeats)

    def _send_files(self, sender: JobSender, parameters: Parameters, files: list[SourceFile]) -> None:
        attempt, period, before = self._attempt, period_of(parameters, self._attempt.job.number), 0
        opened = partial(FileRows, attempt.project, period, self._transfer, self._known_names(period))
        for file in files:
            if (current := opened(file)).needs_check and not attempt.job.request.arrived:
                attempt.once(f"checked {file.name} {file.stamp}", partial(self._read_whole, current))
        attempt.progress.empty_rows = start = 0

        def tables(file: SourceFile) -> Generator[pa.Table]:
            nonlocal before, start, current
            current = opened(file)
            start, attempt.progress.has_share = before, attempt.progress.has_share and not current.is_read_first
            yield from self._pausing(current.tables())
            before += file.size
            attempt.progress.empty_rows += current.reader.empty_rows

        parts = [Part(file.name, partial(tables, file)) for file in files]
        sender.send(period.date, parts, self._repeats, lambda rows: start + current.bytes_of(rows))
        sender.drain()
        attempt.progress.bytes, attempt.progress.has_share = before, True

    def _read_whole(self, rows: FileRows, check: Callable[[pa.Table], None] = lambda _: None) -> None:
        self._attempt.progress.doing = f"checking {rows.name}"
        with closing(rows.tables()) as tables:
            splitter = BlockSplitter(lambda: next(tables, None), self._service)
            while True:
                with self._attempt.timed_read(rows.name):
                    if (some := splitter.take(_CHECKED_ROWS, _CHECKED_BYTES)) is None:
                        return
                check(some)

    def _post_tasks(self, ended: Parameters) -> None:
        attempt = self._attempt
        if not self._service.post_tasks:
            return
        counts, main = final_counts(attempt.state, attempt.job, {}), attempt.steps[MAIN_PARAMETERS]
        common = {**of_stage(attempt, "post"), **ended, "DATA_COUNT": counts["rows"] - counts["dead_letters"]}
        outputs: dict[str | None, list[Parameters]] = {}
        for sink in {task.sink for task in self._service.post_tasks}:
            own = self._tables(main, sink) | ({"DATA_COUNT": counts["sinks"].get(sink, 0)} if sink else {})
            outputs[sink] = [own | files for files in self._files_of(sink)] or (
                [] if self._service.source.reads_files else [own]
            )
        run_tasks(attempt, self._runner, "post", common | self._tables(main, None), outputs)

    def _files_of(self, sink: str | None) -> list[dict[str, Value]]:
        steps, sources = (
            self._attempt.steps,
            {file.name: of_source(self._service, file.name, file.path) for file in self._sources.noted},
        )
        return [
            {
                **sources.get(planned["source"], {}),
                "TGT_FILE_NAME": planned["path"],
                "FILE_SIZE": steps[f"published {planned['tag']}"],
                "server": planned["server"],
            }
            for planned in planned_files(steps)
            if sink in (None, planned["sink"])
        ] or list(sources.values())
