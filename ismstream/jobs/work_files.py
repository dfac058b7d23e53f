"""Finishes a job's target files: adds header and trailer to the blocks that its file sinks have appended."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any

from ismstream.files.streams import as_file
from ismstream.files.writers.cells import added
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import LEAVE_ALONE, FileTransfer, TargetFile, write_if_admitted
from ismstream.jobs.target_files import TargetFiles, planned_files, target_of
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.model.parameters import Parameters
from ismstream.sinks.file.sink import FileSink
from ismstream.state.jobs import Job
from ismstream.state.store import State


@dataclass
class _Pieces:
    rows: int = 0
    size: int = 0
    head: int = 0
    columns: str | None = None
    sums: dict[str, Decimal] = field(default_factory=dict)

    parts: list[tuple[str, int, int]] = field(default_factory=list)  # each one's path, first byte and size

    def add(self, output: dict[str, Any]) -> None:
        if "part_of" in output:
            self.parts.append((output["TGT_FILE_NAME"], output["head"] * bool(self.parts), output["FILE_SIZE"]))
        elif output["offset"] != self.size:
            raise _disturbed(output["TGT_FILE_NAME"])
        if self.columns not in (None, output["columns"]):
            raise Misconfigured("the sources of one target file differ in their columns", "List the sink's `columns`.")
        self.head = self.head if self.size else output["head"]
        self.rows, self.size, self.columns = self.rows + output["DATA_COUNT"], output["FILE_SIZE"], output["columns"]
        for name in (key.removeprefix("sum ") for key in output if key.startswith("sum ")):
            self.sums[name] = added(self.sums.get(name, Decimal()), Decimal(output[f"sum {name}"]))


def _disturbed(path: str) -> Diverged:
    return Diverged(
        f"the work file {path} was changed or taken away, so the job's file cannot be made whole",
        LEAVE_ALONE,
    )


def _outputs(state: State, job: Job) -> Iterator[dict[str, Any]]:
    for *_, outputs in state.job_blocks.committed(job.task, job.number):
        yield from (output for output in outputs["sinks"].values() if "offset" in output)


def parts_of(state: State, job: Job) -> dict[str, list[str]]:
    """By the name of their work file."""
    parts = defaultdict(list)
    for output in (output for output in _outputs(state, job) if "part_of" in output):
        parts[output["part_of"]].append(output["TGT_FILE_NAME"])
    return parts


def discard_parts(transfer: FileTransfer, work: TargetFile, parts: Iterable[str]) -> None:
    for path in parts:
        with transfer.writing(work) as store:
            store.remove(path)


def publish_work_files(attempt: Attempt, transfer: FileTransfer, targets: TargetFiles, ended: Parameters) -> None:
    plans = {planned["temp"]: planned for planned in reversed(planned_files(attempt.steps))}
    pieces = {temp: _Pieces() for temp in plans}
    for output in _outputs(attempt.state, attempt.job) if plans else ():
        pieces[output.get("part_of", output["TGT_FILE_NAME"])].add(output)
    for temp, planned in reversed(plans.items()):
        work = target_of(planned)
        tag, size, head = attempt.once(
            f"whole {work.tag}", partial(_complete, attempt, transfer, planned, pieces[temp], ended)
        )
        targets.publish(replace(work, tag=tag), size, head)
        targets.mark(planned)
        if tag != work.tag:
            transfer.discard(work)
            discard_parts(transfer, work, (path for path, *_ in pieces[temp].parts))


def _complete(
    attempt: Attempt, transfer: FileTransfer, planned: dict[str, Any], pieces: _Pieces, ended: Parameters
) -> tuple[str, int, int]:
    """The tag, the size and the head's size of the whole file. A repeat writes the same bytes again."""
    target, attempt.progress.doing = target_of(planned), f"completing {planned['name']}"
    sink = FileSink(attempt.project, attempt.job.service, planned["sink"], transfer.connection(target.system, target))
    sink.writer = writer = sink.writer_of(
        attempt.service.target_format(planned["sink"], target.name), planned.get("work_key")
    )
    parameters = {**planned["parameters"], **ended, "DATA_COUNT": pieces.rows}
    is_rewritten = writer.is_rewritten or not pieces.size or bool(pieces.parts)
    parts = pieces.parts or [(target.temp, 0, pieces.size)] * bool(pieces.size)
    trailer = b"" if is_rewritten else writer.trailer(parameters, pieces.sums)
    with transfer.writing(target) as store:
        for path, _, size in parts:
            if not size <= (store.size(path) or 0) <= size + len(trailer):
                raise _disturbed(path)
        if is_rewritten:
            with ExitStack() as reads:
                target = replace(target, tag=f"{target.tag}-whole")
                read = partial(_chunks, attempt, transfer, target, parts)
                temp, sent = str(transfer.staged(store, target, 0).temp), list[int]()
                whole = writer.whole(lambda: as_file(reads.enter_context(closing(read()))), parameters, pieces.sums)
                write_if_admitted(attempt.landing, partial(store.write, temp), _measured(whole, sent))
            size = sum(sent) if len(store.forms) == 1 else store.size(temp) or 0
            head = size if target.if_exists == "append" else 0
        else:
            if trailer:
                store.write_at(target.temp, pieces.size, trailer)
            temp, size, head = target.temp, pieces.size + len(trailer), pieces.head
        store.seal(temp, [size])
        file, start = transfer.staged(store, target, size, head), store.part(temp, 0, head) if head else b""
    if target.if_exists == "append" and size > head and (file := sink.place(file, start)).offset:
        sink.check_ending(file)
    return target.tag, size, head


def _chunks(
    attempt: Attempt, transfer: FileTransfer, work: TargetFile, parts: list[tuple[str, int, int]]
) -> Generator[bytes]:
    for path, start, _ in parts:
        with (
            transfer.connection(work.system).use(work.server) as store,
            closing(store.read_from(path, start)) as chunks,
        ):
            for chunk in chunks:
                attempt.pause()
                yield chunk


def _measured(chunks: Iterable[bytes], sizes: list[int]) -> Iterator[bytes]:
    for chunk in chunks:
        sizes.append(len(chunk))
        yield chunk
