"""Drives the producer loop for a job: it sends the job's rows, and waits until the sinks have committed them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import date

from confluent_kafka import Producer

from ismstream.databases.pool import Databases
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.repeats import Repeats
from ismstream.jobs.source import JobInput, JobSource, Part
from ismstream.model.admission import Admission
from ismstream.model.errors import Diverged
from ismstream.producers.loop import ProducerLoop
from ismstream.producers.publisher import Publisher
from ismstream.producers.recorder import Recorder
from ismstream.producers.source import LeaseHolder, SourceContext
from ismstream.worker.threads import Worker

_LOOK_SECONDS = 0.03


class JobLoop(ProducerLoop):
    """The producer loop of a batch service, whose thread sees each resend through before it does anything else."""

    def __init__(self, worker: Worker, producer: Producer, owner: str, admit: Admission = nullcontext) -> None:
        self.task = worker.state.tasks.get(worker.task.service)
        holder = LeaseHolder(worker.state, self.task, owner)
        self.source = JobSource(SourceContext(worker.project, self.task.service, Databases(), holder), admit)
        super().__init__(worker, holder, Recorder(self.source, holder, admit), Publisher(worker, producer))

    def settled(self, *, fresh: bool = False) -> int:
        """The last block that every sink has."""
        task = self._worker.current
        if fresh or task.resend.next is not None:
            while (task := self._worker.state.tasks.get(task.service)).resend.next is not None:
                self.resend(task)
            self.task = task
        return self.applied(task)


class JobSender:
    """Sends one attempt's blocks, after the last one that an earlier attempt has committed."""

    def __init__(self, attempt: Attempt, loop: JobLoop) -> None:
        """Returns once no block of an earlier attempt is in doubt."""
        self._attempt = attempt
        self._loop = loop
        self._flying: deque[tuple[int, int, int]] = deque()  # block, rows, and bytes of the sources read so far
        self._committed: dict[str | None, list[tuple[int, str]]] = defaultdict(list)
        self._was_comparing = False
        attempt.progress.doing = "waiting for the sinks"
        while self._rewind() > loop.settled(fresh=True):
            attempt.pause(0.1)
        for source, count, hashed, _ in attempt.state.job_blocks.committed(attempt.job.task, attempt.job.number):
            self._committed[source].append((count, hashed))
        attempt.progress.rows = sum(count for blocks in self._committed.values() for count, _ in blocks)

    def _rewind(self) -> int:
        with self._attempt.landing():
            return self._attempt.state.job_blocks.rewind(self._attempt.job.task, self._attempt.job.number)

    @property
    def has_begun(self) -> bool:
        return bool(self._committed)

    def send(
        self, day: date, parts: Sequence[Part], repeats: Repeats, bytes_upto: Callable[[int], int] = lambda _: 0
    ) -> None:
        """`bytes_upto` gives the bytes of all sources up to a row of the one that is being read."""
        attempt, loop = self._attempt, self._loop
        if not self._committed.keys() <= {part.name for part in parts}:
            raise Diverged("the service has another source than when the job began", "Put it back, or run a new job.")

        @contextmanager
        def reading(what: str, compares: bool) -> Iterator[None]:
            attempt.progress.doing = f"comparing {what} with what was delivered" if compares else f"reading {what}"
            if self._was_comparing and not compares:  # What an earlier attempt did is no part of the rate.
                attempt.progress.bytes = bytes_upto(sum(count for count, _ in self._committed.get(what, ())))
                attempt.progress.restart()
            self._was_comparing = compares
            with attempt.timed_read(what):
                yield

        loop.source.input = JobInput(attempt.job.number, day, parts, self._committed, reading, repeats.check)
        with attempt.landing():
            loop.recorder.restart()
        while entry := loop.produce(loop.task).entry:
            self._flying.append((entry.number, entry.row_count, bytes_upto(entry.upto)))
            self._note(loop.settled())
            if len(self._flying) >= (window := loop.sizer.window):
                self.drain(window - max(1, window // 4))

    def _note(self, applied: int) -> None:
        attempt, progress = self._attempt, self._attempt.progress
        while self._flying and self._flying[0][0] <= applied:
            block, rows, progress.bytes = self._flying.popleft()
            progress.rows += rows
            if attempt.service.commit.rollback != "all":
                progress.dead_letters += len(list(attempt.state.letters.of_blocks(attempt.job.task, block, block)))

    def finish(self) -> None:
        """A sink steps over a void block, so that it has passed the last one proves nothing."""
        self.drain()
        job = self._attempt.job
        committed = self._attempt.state.job_blocks.committed(job.task, job.number)
        if sum(count for _, count, *_ in committed) != self._attempt.progress.rows:
            raise Diverged("some of its blocks were given up while it ran", "A retry goes on if those were the last.")

    def drain(self, left: int = 0) -> None:
        self._loop.flush()
        while len(self._flying) > left:
            self._attempt.pause(_LOOK_SECONDS)
            self._note(self._loop.settled(fresh=True))
