"""Files as a target. A block is staged under a temporary name, and the state database keeps the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Self

from ismstream.files.publication import Staged
from ismstream.model.errors import Misconfigured, Superseded
from ismstream.model.faults import Point, reach
from ismstream.model.findings import Notes
from ismstream.model.parameters import Parameters
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.checkpoint import Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.file.check import check_file
from ismstream.sinks.file.commit import FileCommit, PendingBlock
from ismstream.sinks.file.job_sink import JobFileSink
from ismstream.sinks.file.sink import FileSink, Rendered, connection_of
from ismstream.sinks.target import Previewed, Sample, Target, TargetContext
from ismstream.state.journal import Journal, TempFile
from ismstream.state.store import State


@dataclass
class _Transaction:
    xid: str | None = None
    number: int = 0
    claim: Callable[[Checkpoints], Checkpoints] = dict
    token: str | None = None
    temp: TempFile | None = None
    file: Staged | None = None
    data: bytes = b""
    held: PendingBlock | None = None  # from the moment at which the journal may have it


class FileTarget(Target):
    """One sink's files. A block is staged under a temporary name, and renamed or appended after the decision."""

    holds_locks = False

    def __init__(self, context: TargetContext, system: str, sink: str) -> None:
        super().__init__(system, [sink])
        self._context = context
        self._project = context.project
        self._service = context.name
        self._sink = sink
        self._connection = connection_of(context.project, context.name, sink, system)
        self._open = _Transaction()
        self._ends_whole: str | None = None  # the last file found to end with a whole record

    @classmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "Sequence[Target]":
        return [cls(context, str(context.service.sinks[sink].system), sink) for sink in sinks]

    @classmethod
    def findings(cls, context: TargetContext, sink: str, sample: Sample) -> Notes:
        return check_file(context.project, context.name, sink, sample.mapped)

    @classmethod
    def preview(cls, context: TargetContext, sink: str, sample: Sample) -> Previewed:
        project, name, config = context.project, context.name, context.service.sinks[sink]
        files = FileSink(project, name, sink, connection_of(project, name, sink, str(config.system)))
        try:
            if context.service.kind == "batch":
                files.writer = files.writer_of(
                    project.batch(name).target_format(sink, config.file or sample.table or "")
                )
            writer = files.writer
        except ValueError:  # The request's name will say it.
            return f"a file in {config.system}", sample.mapped, {}
        return f"a {writer.layout.type} file in {config.system}", sample.mapped, writer.encode(sample.mapped).rejected

    @property
    def _state(self) -> State:
        assert self._context.state is not None
        return self._context.state

    @cached_property
    def _journal(self) -> Journal:
        assert self._context.task is not None
        return Journal(self._state.database, self._context.task.id, self._sink)

    @cached_property
    def _file_commit(self) -> FileCommit:
        return FileCommit(self._connection, self._journal)

    @cached_property
    def _member(self) -> FileSink:
        """A target from a former plan may have a sink that is gone."""
        if self._project.services[self._service].kind == "batch":
            return JobFileSink(self._project, self._service, self._sink, self._connection, self._state.jobs)
        return FileSink(self._project, self._service, self._sink, self._connection)

    def check(self) -> None:
        with self._connection.use() as store:
            self._member.abilities(store)

    def close(self) -> None:
        self._connection.close()

    def cannot_prepare(self) -> str | None:
        return None

    def checkpoints(self) -> Checkpoints:
        return {sink: Checkpoint.from_json(stored) for sink, stored in self._journal.checkpoints().items()}

    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        self._journal.begin(asdict(checkpoint))

    def rename(self, former: str, sink: str) -> None:
        self._journal.take_over(former)

    def hand_over(self, renamed: Self, task: str) -> None:
        """Its checkpoint is in the state database, under the task."""

    def fence(self, at_least: int) -> Checkpoints:
        if self._journal.read() is None:
            return {}
        with self._journal.changing() as stored:
            stored.checkpoint = {**stored.checkpoint, "epoch": max(at_least, stored.checkpoint["epoch"] + 1)}
        fenced = Checkpoint.from_json(stored.checkpoint)
        if (held := PendingBlock.of(stored)) is not None:
            if not held.decided:  # A frozen worker has woken since the list was made.
                raise Superseded(f"{self.name} has block {held.number} in doubt")
            self.complete_decided()
            fenced = replace(held.checkpoint, epoch=fenced.epoch)
        self._file_commit.sweep(fenced.epoch, lambda _: True)
        return {self._sink: fenced}

    def complete_decided(self) -> None:
        self._file_commit.complete_decided()

    def render(self, delivery: Delivery) -> Rendered:
        return self._member.render(delivery)

    def preload(self, rendered: Rendered) -> None:
        now = self._open
        now.number = rendered.delivery.number
        if self._member.redraft(rendered):
            self._discard()
        if rendered.draft is not None and now.file is None:
            now.file, now.data = self._member.upload(rendered.draft, now.number, self._announce)
            reach(Point.FILE_STAGED)

    def _announce(self, temp: TempFile) -> None:
        self._journal.expect(temp)
        self._open.temp = temp
        reach(Point.FILE_ANNOUNCED)

    def _discard(self) -> None:
        temp, self._open.temp, self._open.file = self._open.temp, None, None
        if temp is not None:
            self._file_commit.delete(temp)

    def begin(self, xid: str | None) -> None:
        self._open.xid = xid

    def claim(self, delivery: Delivery, epoch: int, *, ordered: bool = True) -> Checkpoints:
        """Only a look. The claim is made again when the journal takes the block."""
        now = self._open
        now.number, now.claim = delivery.number, partial(self.advanced, delivery=delivery, epoch=epoch, ordered=ordered)
        return super().claim(delivery, epoch, ordered=ordered)

    def store_checkpoints(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        """Nothing yet: the journal gets the checkpoint together with the block."""

    def stage(self, rendered: Rendered, *, find_bad_rows: bool = True) -> None:
        self.preload(rendered)
        self._place()

    def _place(self) -> None:
        now = self._open
        try:
            now.file = now.file and self._member.place(now.file, now.data)
            if now.file and now.file.offset and now.file.path != self._ends_whole and self._is_next():
                self._member.check_ending(now.file)
                if self._project.services[self._service].kind == "deferred" and (stored := self._journal.read()):
                    self._member.check_is_new(now.file, now.data, stored.appended)
                self._ends_whole = now.file.path
        except Misconfigured:
            stored = self._journal.read()
            held = PendingBlock.of(stored)
            if (stored and Checkpoint.from_json(stored.checkpoint).has(now.number)) or (
                held and held.number == now.number
            ):
                raise Superseded("another worker has written its file", block=now.number) from None
            raise

    def _is_next(self) -> bool:
        stored = self._journal.read()
        return bool(stored and not stored.held and stored.checkpoint["block"] == self._open.number - 1)

    def restage(self, rendered: Rendered) -> bool:
        if not self._member.redraft(rendered):
            return False
        self._discard()
        self.stage(rendered)
        return True

    def outputs(self, rendered: Rendered) -> dict[str, Parameters]:
        if self._member.config.if_exists == "append":
            self._place()  # Earlier blocks may have come in since it was staged.
        file = self._open.file
        if file is None or rendered.draft is None:
            return {}
        about = {"offset": file.offset, "head": file.head, **rendered.draft.about} if rendered.draft.about else {}
        return {self._sink: {"TGT_FILE_NAME": file.path, "FILE_SIZE": file.final_size, "server": file.server, **about}}

    def note(self, rendered: Rendered, letter_note: DeadLetterNote) -> Checkpoints:
        self._open.token = letter_note.token
        return super().note(rendered, letter_note)

    def _hold(self, *, decided: bool) -> PendingBlock:
        now = self._open
        intact = self._file_commit.is_intact(now.file)
        with self._journal.changing() as stored:
            checkpoint = now.claim({self._sink: Checkpoint.from_json(stored.checkpoint)})[self._sink]
            if (other := PendingBlock.of(stored)) is not None:
                raise Superseded(f"{self.name} is busy with block {other.number}", block=now.number)
            if not intact:  # And no successor has swept it away, or the claim would have failed.
                raise Misconfigured(
                    f"a temporary file in {self.name} was gone as soon as it was written",
                    "Have the receiver leave .ismstream-*.tmp alone, or set the system's temp_directory.",
                )
            checkpoint = checkpoint.noting(now.token) if now.token else checkpoint
            now.held = PendingBlock(now.xid, now.number, checkpoint, now.file, decided)
            stored.held, stored.data = asdict(now.held), now.data if now.file and not now.file.temp else None
        return now.held

    def prepare(self) -> None:
        self._hold(decided=False)

    def commit(self) -> None:
        now = self._open
        try:
            with self._file_commit.turn:
                if (held := now.held) is None:
                    self.complete_decided()
                    self._place()
                    self._file_commit.finish(held := self._hold(decided=True), now.data, again=False)
                elif not self._file_commit.commit(held, now.data):
                    raise Superseded(f"{self.name} no longer has it prepared", block=now.number)
        finally:
            self.abort() if now.held is None else self.release()
        self._file_commit.sweep(held.checkpoint.epoch, lambda temp: held.checkpoint.has(temp.block))

    def abort(self) -> None:
        try:
            if self._open.held is None or self._file_commit.roll_back(self._open.held):
                self._discard()
        finally:
            self.release()

    def release(self) -> None:
        self._open = _Transaction()

    def in_doubt(self) -> list[str]:
        held = PendingBlock.of(self._journal.read())
        return [str(held.xid)] if held and not held.decided else []

    def recover(self, xid: str, *, commit: bool) -> None:
        held = PendingBlock.of(stored := self._journal.read())
        if stored and held and held.xid == xid and not held.decided:
            self._file_commit.commit(held, stored.data) if commit else self._file_commit.roll_back(held)
