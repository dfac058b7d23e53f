"""Files as a target. A block is staged under a temporary name, and the state database keeps the checkpoint."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Self, cast

from ismstream.config.log import LogSink
from ismstream.files.publication import Staged
from ismstream.model.change_rows import as_rows
from ismstream.model.errors import Misconfigured, Superseded
from ismstream.model.faults import Point, reach
from ismstream.model.findings import Notes
from ismstream.model.parameters import Parameters
from ismstream.model.table_changes import info_of
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.checkpoint import Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.file.changes import ChangeFileSink
from ismstream.sinks.file.check import check_file
from ismstream.sinks.file.commit import FileCommit, PendingBlock
from ismstream.sinks.file.job_sink import JobFileSink
from ismstream.sinks.file.sink import FileSink, Rendered, connection_of
from ismstream.sinks.target import Previewed, Sample, Target, TargetContext
from ismstream.state.journal import Journal, TempFile
from ismstream.state.store import State

Files = tuple[Delivery, list[Rendered]]


@dataclass
class _Upload:
    sink: FileSink
    file: Staged
    data: bytes


def _redraft(files: list[Rendered]) -> bool:
    return sum(own.sink.redraft(own) for own in files) > 0


@dataclass
class _Transaction:
    xid: str | None = None
    number: int = 0
    claim: Callable[[Checkpoints], Checkpoints] = dict
    token: str | None = None
    temps: list[TempFile] = field(default_factory=list)
    uploads: list[_Upload] = field(default_factory=list)
    held: PendingBlock | None = None  # from the moment at which the journal may have it

    @property
    def data(self) -> list[bytes]:
        return [upload.data for upload in self.uploads]


class FileTarget(Target):
    """One sink's files. They are staged under temporary names, and renamed or appended after the decision."""

    holds_locks = False

    def __init__(self, context: TargetContext, system: str, sink: str) -> None:
        super().__init__(system, [sink])
        self._context = context
        self._project = context.project
        self._service = context.name
        self._sink = sink
        self._connection = connection_of(context.project, context.name, sink, system)
        self._open = _Transaction()
        self._ends_whole: deque[str] = deque(
            maxlen=1000 if context.service.source.has_changes else 1
        )  # files found to end with a whole record

    @classmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "Sequence[Target]":
        return [cls(context, str(context.service.sinks[sink].system), sink) for sink in sinks]

    @classmethod
    def findings(cls, context: TargetContext, sink: str, sample: Sample) -> Notes:
        if context.service.source.has_changes and sample.mapped is not None:
            config = cast(LogSink, context.service.sinks[sink]).for_table(info_of(sample.mapped))
            return check_file(context.project, context.name, sink, as_rows(sample.mapped), config)
        return check_file(context.project, context.name, sink, sample.mapped)

    @classmethod
    def preview(cls, context: TargetContext, sink: str, sample: Sample) -> Previewed:
        project, name, config = context.project, context.name, context.service.sinks[sink]
        files = FileSink(project, name, sink, connection_of(project, name, sink, str(config.system)))
        if isinstance(config, LogSink):
            files.config, sample = (
                config.for_table(info_of(sample.mapped)),
                replace(sample, mapped=as_rows(sample.mapped)),
            )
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
        kind = ChangeFileSink if self._project.services[self._service].source.has_changes else FileSink
        return kind(self._project, self._service, self._sink, self._connection)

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

    def render(self, delivery: Delivery) -> Files:
        return delivery, self._member.render_all(delivery)

    def preload(self, rendered: Files) -> None:
        now, (delivery, files) = self._open, rendered
        now.number = delivery.number
        if _redraft(files):
            self._discard()
        for own in files if not now.uploads else ():
            if own.draft is not None:
                now.uploads.append(_Upload(own.sink, *own.sink.upload(own.draft, now.number, self._announce)))
                if own.sink.config.marker:  # Files are published in this order.
                    marker = own.sink.upload_marker(now.uploads[-1].file, now.number, self._announce)
                    now.uploads.append(_Upload(own.sink, marker, b""))
                reach(Point.FILE_STAGED)
        if len({upload.file.path for upload in now.uploads}) < len(now.uploads):
            raise Misconfigured(f"the sink {self._sink} gives two tables one file", "Put the table into its name.")

    def _announce(self, temp: TempFile) -> None:
        self._journal.expect(temp)
        self._open.temps.append(temp)
        reach(Point.FILE_ANNOUNCED)

    def _discard(self) -> None:
        temps, self._open.temps, self._open.uploads = self._open.temps, [], []
        for temp in temps:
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

    def stage(self, rendered: Files, *, find_bad_rows: bool = True) -> None:
        self.preload(rendered)
        self._place()

    def _place(self) -> None:
        now = self._open
        try:
            for upload in now.uploads:
                upload.file = file = upload.sink.place(upload.file, upload.data)
                if file.offset and file.path not in self._ends_whole and self._is_next():
                    upload.sink.check_ending(file)
                    if self._project.services[self._service].kind == "deferred" and (stored := self._journal.read()):
                        upload.sink.check_is_new(file, upload.data, stored.appended)
                    self._ends_whole.append(file.path)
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

    def restage(self, rendered: Files) -> bool:
        if not _redraft(rendered[1]):
            return False
        self._discard()
        self.stage(rendered)
        return True

    def outputs(self, rendered: Files) -> dict[str, Parameters]:
        if self._member.config.if_exists == "append":
            self._place()  # Earlier blocks may have come in since it was staged.
        draft = next((own.draft for own in rendered[1] if own.draft), None)
        if draft is None or not self._open.uploads:
            return {}
        file = self._open.uploads[0].file
        about = {"offset": file.offset, "head": file.head, **draft.about} if draft.about else {}
        return {self._sink: {"TGT_FILE_NAME": file.path, "FILE_SIZE": file.final_size, "server": file.server, **about}}

    def note(self, rendered: Files, letter_note: DeadLetterNote) -> Checkpoints:
        self._open.token = letter_note.token
        return super().note(rendered, letter_note)

    def _hold(self, *, decided: bool) -> PendingBlock:
        now = self._open
        intact = self._file_commit.is_intact(files := [upload.file for upload in now.uploads])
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
            now.held = PendingBlock(now.xid, now.number, checkpoint, files, decided)
            stored.held, stored.data = asdict(now.held), now.data[0] if files and not files[0].temp else None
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
            self._file_commit.commit(held, stored.file_data) if commit else self._file_commit.roll_back(held)
