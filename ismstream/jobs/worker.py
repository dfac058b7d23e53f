"""The producer thread of a batch service. It runs one job at a time, enforces its timeouts and records its result."""

import logging
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace

from ismstream.config.loader import read_project
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.arrived_file import DAMAGED, ArrivedFile, Replaced
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.progress import final_counts
from ismstream.jobs.schedule import due_id
from ismstream.jobs.sending import JobLoop
from ismstream.jobs.steps import JobSteps
from ismstream.jobs.target_files import planned_files, target_of
from ismstream.jobs.watch import Watch
from ismstream.jobs.work_files import discard_parts, parts_of
from ismstream.model.admission import Admission
from ismstream.model.clock import wall_clock
from ismstream.model.errors import IsmError, Misconfigured, Superseded, Unavailable
from ismstream.producers.role import ProducerRole
from ismstream.state.jobs import Job, Request
from ismstream.state.records import SOURCE, Backlog, JobState, Task
from ismstream.worker.context import Context
from ismstream.worker.threads import SIGN_OF_LIFE, TICK, Worker

log = logging.getLogger("ismstream")
_TRIES = 3  # without getting any further
_PRUNED_AT_ONCE = 100


@dataclass
class _Tries:
    """What holds across the attempts that one request gets."""

    key: tuple[int, int]
    deadline: float
    reached: object = None
    failures: int = 0


class JobWorker(Worker):
    """Takes a service's jobs in the order of their requests.

    It runs each attempt in a second thread, so that it can end a job whose source hangs.
    """

    def __init__(self, context: Context, task: Task, project: Project, role: ProducerRole) -> None:
        super().__init__(context, task, project, SOURCE)
        self._config = project.batch(task.service)
        self._owner = role.owner
        self._producer = role.producer if task.service in context.partitions else None
        self._databases = Databases(writing=True)
        self._running: tuple[Attempt, Future[None]] | None = None
        self._tries = _Tries((0, 0), 0)
        self._fired: str | None = None
        self._reported_at = self._prune_due = self._schedule_due = 0.0
        self._is_tidy = False
        is_watching = self._config.source.watch and not context.passing
        self._watch = Watch(project, self.state, task, self._owner) if is_watching else None

    def drop_after_error(self) -> None:
        running, self._running, self._is_tidy = self._running, None, False
        if running:
            running[0].abandon()
            while time.monotonic() < running[0].task_until:
                time.sleep(0.05)

    def close(self) -> None:
        self.drop_after_error()
        self._databases.close()
        if self._watch:
            self._watch.close()

    def _open_loop(self, guard: Admission = nullcontext) -> JobLoop:
        if self._producer is None:
            raise Unavailable(f"the topics of {self.task.service} are still being made")
        return JobLoop(self, self._producer, self._owner, guard)

    def step(self) -> None:
        if self.task.mode != "running":
            self.stop.wait(TICK)
            return
        self._look(self._watch) if self._watch else self._fire_schedule()
        if not self._running and time.monotonic() > self._prune_due:  # A busy service is never idle.
            self._prune(self.current)
        if self._running:
            self._look_after(*self._running)
        elif not self.current.due.jobs or (job := self.state.jobs.due(self.task.id)) is None:
            self._idle()
        elif (task := self.state.tasks.get(self.task.service)).revision != self.task.revision:
            self.stop.wait(0.05)  # A worker with the newer configuration is about to take over.
        elif job.state == "queued":
            afresh = job.attempts > 1 or task.has_failed(*task.problems) or self._is_outdated()
            self.state.jobs.begin(job, task, self._owner, wall_clock(), afresh=afresh)
        elif job.state == "stopping":
            self._finish(job)
        else:
            self._start(job)

    def _is_outdated(self) -> bool:
        with suppress(IsmError):
            now = read_project(self.project.folder)
            service = now.services.get(self.task.service, self.service)
            return (service, now.settings.systems) != (self.service, self.project.settings.systems)
        return False

    def _look(self, watch: Watch) -> None:
        had_trouble = watch.trouble is not None
        watch.look_if_due()
        if watch.trouble:
            self.reporter.retrying(watch.trouble)
        elif had_trouble:
            self.reporter.fine()

    def _fire_schedule(self) -> None:
        if self.context.passing or time.monotonic() < self._schedule_due:
            return
        self._schedule_due = time.monotonic() + 1
        if (id_ := due_id(self.task.service, self._config, wall_clock())) not in (None, self._fired):
            if any(
                job.request.scheduled and job.state == "queued"
                for job in self.state.jobs.newest([self.task.service], 10)
            ):
                log.warning("%s: %s is left out, because the job before it has not started", self.task.service, id_)
            else:
                self.state.jobs.add(self.task, str(id_), Request(scheduled=True), "the schedule")
            self._fired = id_

    def _start(self, job: Job) -> None:
        if self._tries.key != (job.number, job.attempts):
            self._tries = _Tries((job.number, job.attempts), time.monotonic() + self._config.timeouts.job)
        attempt, outcome = Attempt(self, self._owner, job), Future[None]()

        def run() -> None:
            try:
                JobSteps(attempt, self.context.cluster, self._databases, self._open_loop).run()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        log.info("%s: job %s is running", job.service, job.id)
        self._running = (attempt, outcome)
        threading.Thread(target=run, name=f"job {job.id}", daemon=True).start()

    def _look_after(self, attempt: Attempt, outcome: "Future[None]") -> None:
        job, timeouts, task = attempt.job, self._config.timeouts, self.current
        wait([outcome], TICK)
        has_ended, counts, now, reading = outcome.done(), attempt.progress.counts(), time.monotonic(), attempt.reading
        if has_ended and outcome.exception() is None:
            self._end(job, counts | {"share": 1.0}, succeeded=True)
            return
        self.state.jobs.count(job, counts)
        if failure := next((problem for problem in task.problems.values() if problem.failed), None):
            self._fail(job, failure.message.removeprefix(f"block {failure.block}: "), is_damaged=failure.blames_rows)
        elif now > self._tries.deadline:
            trouble = "".join(f"; {problem.message}" for problem in task.problems.values())
            self._fail(
                job, f"it has taken more than {timeouts.job:g} s (timeouts.job), and was {counts['doing']}{trouble}"
            )
        elif reading and now > reading[0] + timeouts.read:
            self._fail(job, f"{reading[1]} has given no block in {timeouts.read:g} s (timeouts.read)")
        elif has_ended:
            self._react(attempt, outcome.exception())
        elif not self._tries.failures or self._tries.reached != _reached(attempt):
            self._clear_problem()

    def _clear_problem(self) -> None:
        if not (self._watch and self._watch.trouble):
            self.reporter.fine()

    def _react(self, attempt: Attempt, error: BaseException | None) -> None:
        tries = self._tries
        if isinstance(error, Unavailable):
            tries.failures, tries.reached = 1 + tries.failures * (tries.reached == _reached(attempt)), _reached(attempt)
        # Nobody waits for a watched file's job, to ask for it again.
        is_patient = tries.failures < _TRIES or attempt.job.request.arrived
        if isinstance(error, Superseded) or (isinstance(error, Unavailable) and is_patient):
            self.drop_after_error()
            self.reporter.retrying(error)
            self.stop.wait(0.5 * min(tries.failures, 4) ** 2 + TICK)
        elif isinstance(error, Replaced):
            self._fail(attempt.job, str(error), outcome="cancelled")
        elif isinstance(error, IsmError):
            self._fail(attempt.job, str(error), is_damaged=error.blames_rows)
        else:
            log.error("%s: unexpected error", self.task.service, exc_info=error)
            self._fail(attempt.job, f"unexpected {type(error).__name__}: {error}. The log has the traceback.")

    def _fail(self, job: Job, cause: str, *, is_damaged: bool = False, outcome: JobState = "failed") -> None:
        if (task := self.state.tasks.get(job.service)).lease.owner != self._owner:
            raise Superseded("another producer has taken the service")
        if is_damaged and job.request.arrived:
            self.state.jobs.note(job, self._owner, {DAMAGED: cause.replace("\0", "\\0")})
        self.state.jobs.halt(job, task, outcome, cause, f"stopped: {cause}")
        self.drop_after_error()

    def _finish(self, job: Job) -> None:
        """A job that is stopping ends once each admitted block is known to be committed or not."""
        passed = self.state.job_blocks.rewind(job.task, job.number)
        if passed and not self._config.is_direct:
            with closing(self._open_loop()) as loop:
                if passed > loop.settled(fresh=True):
                    self.stop.wait(0.1)
                    return
        if job.request.arrived and job.outcome == "failed":
            self._reject(job)
        self._end(job, job.counts, succeeded=False)

    def _reject(self, job: Job) -> None:
        attempt = Attempt(self, self._owner, job)
        with closing(transfer_for(self.project, None)) as transfer:
            try:
                ArrivedFile(attempt, transfer).reject()
            except Misconfigured as error:
                attempt.tell(f"the file is not moved to {self._config.source.reject}: {error}")

    def _end(self, job: Job, counts: dict[str, object], *, succeeded: bool) -> None:
        outcome = "succeeded" if succeeded else job.outcome or "failed"
        self.state.jobs.end(job, outcome, final_counts(self.state, job, counts), wall_clock())
        level = logging.ERROR if outcome == "failed" and not self.context.passing else logging.INFO
        log.log(level, "%s: job %s %s%s", job.service, job.id, outcome, f": {job.error}" if job.error else "")
        self.drop_after_error()
        self._reported_at = 0.0

    def _idle(self) -> None:
        task, now = self.current, time.monotonic()
        if self._producer and (not self._is_tidy or task.resend.next is not None or task.due.replay):
            with closing(self._open_loop()) as loop:
                loop.settled(fresh=True)
                if task.due.replay:
                    loop.produce(loop.task, record=loop.recorder.replay)
                    loop.flush()
            self._is_tidy, self._reported_at = True, 0.0
        watch = self._watch
        if now > self._reported_at + SIGN_OF_LIFE:
            is_idle = watch is None or watch.is_idle
            self.state.tasks.report_source(task.id, self._owner, idle=is_idle, backlog=Backlog(0), waiting=None)
            self._reported_at = now
        self._clear_problem()
        self.sleep(min(1 if self._config.schedule else SIGN_OF_LIFE, watch.pause if watch else SIGN_OF_LIFE))

    def _prune(self, task: Task) -> None:
        settings = self.project.settings
        overdue = self.state.jobs.overdue(task.id, wall_clock() - settings.ledger_retention, _PRUNED_AT_ONCE)
        self._prune_due = time.monotonic() + settings.prune_interval * (len(overdue) < _PRUNED_AT_ONCE)
        for job in overdue:
            plans = [] if job.state == "succeeded" else planned_files(self.state.jobs.steps(job.number))
            parts = parts_of(self.state, job) if plans else {}
            if self.state.jobs.expire(job, min(task.applied(self.service.sinks))) and plans:
                with suppress(IsmError), closing(transfer_for(self.project, self._config.agent)) as transfer:
                    for target in map(target_of, plans):
                        transfer.discard(target)
                        discard_parts(transfer, target, parts.pop(target.temp, ()))
                        transfer.discard(replace(target, tag=f"{target.tag}-whole"))


def _reached(attempt: Attempt) -> object:
    return attempt.progress.rows, attempt.progress.bytes // 2**20, len(attempt.steps)
