"""Direct transfer: each file streams from store to store, to a temporary name that a retry goes on with."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

from ismstream.config.batch import BatchService
from ismstream.files import pgp
from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import Convert, SourceFile
from ismstream.jobs.target_files import TargetFiles, planned_files, target_of


def has_copied(attempt: Attempt) -> bool:
    return any(name.startswith("copy ") for name in attempt.steps)


def _with_pgp(service: BatchService, sink: str, source: str, target: str) -> Convert | None:
    reading, writing = service.source.pgp, service.sinks[sink].pgp

    def convert(chunks: Generator[bytes]) -> Generator[bytes]:
        with closing(pgp.decrypted(chunks, reading, source) if reading else chunks) as plain:
            yield from pgp.encrypted(plain, writing, target) if writing else plain

    return convert if reading or writing else None


def copy_files(attempt: Attempt, files: list[SourceFile]) -> None:
    progress, sources, plans, before = (
        attempt.progress,
        {file.name: file for file in files},
        planned_files(attempt.steps),
        0,
    )
    progress.total_bytes, is_first = sum(sources[planned["source"]].size for planned in plans), True

    def on_progress(done: int) -> None:
        nonlocal is_first
        attempt.pause()
        progress.bytes = before + done
        if is_first:
            progress.restart()
        is_first = False
        if done and step not in attempt.steps:
            attempt.note({step: {"stamp": file.stamp}})

    with closing(transfer_for(attempt.project, attempt.service.agent, on_progress, attempt.landing)) as transfer:
        for planned in plans:
            file, step = sources[planned["source"]], f"copy {planned['tag']}"
            earlier = attempt.steps.get(step, {})
            is_same = tuple(earlier.get("stamp", ())) == file.stamp
            if not (is_same and "size" in earlier):
                progress.doing = f"copying {file.name}"
                if not is_same:  # It is noted with its first bytes, and then replaces those of any other version.
                    attempt.note({step: None})
                convert = _with_pgp(attempt.service, planned["sink"], file.name, planned["name"])
                size = (partial(transfer.copy_through, convert) if convert else transfer.copy)(
                    file, target_of(planned), is_same
                )
                attempt.note({step: {"stamp": file.stamp, "size": size}})
            progress.bytes = before = before + file.size


def publish_copies(attempt: Attempt, targets: TargetFiles) -> None:
    for planned in planned_files(attempt.steps):
        targets.publish(target_of(planned), attempt.steps[f"copy {planned['tag']}"]["size"])
        targets.mark(planned)
