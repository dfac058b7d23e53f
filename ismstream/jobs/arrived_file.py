"""The steps that only a watched file's job has: whether to load the file, and where it goes afterwards."""

import hashlib
import posixpath
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial

from ismstream.files.pgp import decrypted
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import FileTransfer, SourceFile
from ismstream.jobs.progress import has_rows
from ismstream.jobs.source_files import SourceFiles
from ismstream.model.dates import fill_moment
from ismstream.model.errors import BadRow, Diverged, IsmError, Misconfigured
from ismstream.model.faults import Point, reach
from ismstream.sinks.block_parameters import time_text
from ismstream.state.jobs import ARRIVED

DAMAGED = "damaged"  # the step that says why
_REPEATS = "repeats"


class Replaced(IsmError):
    """The file has changed before any of it was delivered. The watch takes it as a new one."""


class ArrivedFile:
    def __init__(self, attempt: Attempt, transfer: FileTransfer) -> None:
        self._attempt = attempt
        self._transfer = transfer
        self._config = attempt.service.source
        self._arrivals = attempt.state.arrivals

    @property
    def is_repeat(self) -> bool:
        return _REPEATS in self._attempt.steps

    def admit(self, check: Callable[[SourceFile], None]) -> None:
        """Returns if the file is to be loaded, or `is_repeat`. `check` raises for a damaged one."""
        attempt, job = self._attempt, self._attempt.job
        attempt.note({DAMAGED: None})
        if self.is_repeat:
            return
        has_begun = has_rows(attempt.state, job)
        file = self._as_it_is(has_begun=has_begun)
        attempt.note({ARRIVED: asdict(file)})
        attempt.progress.files, attempt.progress.total_bytes = 1, file.size
        digest = attempt.once(
            f"digest {file.stamp}", partial(self._digest, file, None if self._config.pgp else file.size)
        )
        self._arrivals.change([job.number], size=file.size, modified=file.modified, digest=digest)
        if not has_begun and (first := self._arrivals.loaded(job.task, file.name, digest)):
            self._arrivals.change([job.number], is_repeat=True)
            attempt.tell(f"{file.name} is the same as the file that the job {first.id} has loaded, so it is not loaded")
            attempt.note({_REPEATS: first.id})
            return
        if not has_begun:
            self._refuse_second_copy(file, digest)
        attempt.once(f"whole {file.stamp} {job.attempts}", partial(check, file))

    def _as_it_is(self, *, has_begun: bool) -> SourceFile:
        arrival = self._arrivals.of(self._attempt.job)
        found = self._transfer.named(self._config.system, arrival.name)
        if found and has_begun and found.stamp != arrival.stamp:
            found = next(iter(SourceFiles(self._attempt, self._transfer).settled([found])), None)
        if found is None:
            moved = self._attempt.steps.get("moved to reject")
            cause = f"{arrival.name} has been rejected, and is {moved}" if moved else f"{arrival.name} is gone"
            raise Misconfigured(cause, "Put it back, or have it sent again.")
        if not has_begun and (found.stamp != arrival.stamp or not arrival.is_present):
            raise Replaced(f"{arrival.name} has changed since it arrived, and is taken as a new file")
        return found

    def _digest(self, file: SourceFile, size: int | None) -> str:
        """Of its first `size` bytes, or of all. Each encryption gives other bytes, so it is of the plain text."""
        hashed, left, keys = hashlib.sha256(), sys.maxsize if size is None else size, self._config.pgp
        self._attempt.progress.doing = f"comparing {file.name} with the files before it"
        with closing(self._transfer.read(file)) as chunks:
            try:
                for chunk in decrypted(chunks, keys, file.name) if keys else chunks:
                    self._attempt.pause()
                    hashed.update(chunk[:left])
                    left = max(0, left - len(chunk))
            except BadRow:  # Its trial will say so.
                hashed.update(repr(file.stamp).encode())
        return hashed.hexdigest()

    def _refuse_second_copy(self, file: SourceFile, digest: str) -> None:
        own = self._attempt.job
        for arrival, job in self._arrivals.unfinished(own.task, file.name):
            may_be_same = arrival.digest == digest or not (arrival.is_dismissed or job.expired)
            if job.number != own.number and may_be_same and has_rows(self._attempt.state, job):
                raise BadRow(
                    f"the job {job.id} has delivered rows of {file.name} and is unfinished, so these may repeat them",
                    f"Finish it with `ismstream batch retry {job.id}`, or give it up with `ismstream batch cancel`.",
                )

    def put_away(self) -> None:
        """After the post tasks."""
        if self._config.archive or self._config.delete:
            self._attempt.once("put away", partial(self._move, "archive", self._config.archive, None))

    def reject(self) -> None:
        """For a job that is stopping, once no block of it is in doubt."""
        attempt, steps = self._attempt, self._attempt.steps
        if self._config.reject and DAMAGED in steps and ARRIVED in steps and not has_rows(attempt.state, attempt.job):
            reason = f"{steps[DAMAGED]}\nJob: {attempt.job.id}\n"
            self._move("reject", self._config.reject, reason)

    def _move(self, purpose: str, directory: str | None, reason: str | None) -> None:
        attempt, transfer, file = self._attempt, self._transfer, SourceFile(**self._attempt.steps[ARRIVED])
        attempt.progress.doing = f"moving {file.name} to {directory}" if directory else f"deleting {file.name}"
        new = directory and attempt.once(f"moved to {purpose}", partial(self._free_name, file, directory))
        if not (new and transfer.has_moved(file, new)):
            now = transfer.look(file)
            if now and now.stamp == file.stamp:
                with attempt.landing():
                    now = self._take(file, new, reason)
            if now:
                self._keep(file, now, is_loaded=reason is None and not self.is_repeat)
                return
        reach(Point.JOB_MOVED)
        self._arrivals.change([attempt.job.number], is_present=False)
        attempt.tell(f"{file.name} is moved to {new}" if new else f"{file.name} is deleted")

    def _take(self, file: SourceFile, new: str | None, reason: str | None) -> SourceFile | None:
        """Returns the file that has replaced it at the last moment, if one has."""
        if new and reason:
            self._transfer.put(replace(file, name=f"{new}.reason"), reason.encode(errors="backslashreplace"))
        if self._config.marker:  # First, or it could be the marker of the next file of this name.
            self._transfer.remove(replace(file, name=file.name + self._config.marker))
        reach(Point.JOB_MOVING)
        if new is None:
            self._transfer.remove(file)
        return self._transfer.move(file, new) if new else None

    def _free_name(self, file: SourceFile, directory: str) -> str:
        started = datetime.fromisoformat(time_text(self._attempt.service, self._attempt.job.started_at or 0))
        name = posixpath.join(fill_moment(directory, lambda _: started), posixpath.basename(file.name))
        is_taken = self._transfer.look(replace(file, name=name)) is not None
        return f"{name}.{self._attempt.job.number}" if is_taken else name

    def _keep(self, file: SourceFile, now: SourceFile, *, is_loaded: bool) -> None:
        attempt = self._attempt
        is_larger = is_loaded and now.size > file.size and not attempt.job.accepts_changes
        if is_larger and self._digest(now, file.size) == attempt.steps[f"digest {file.stamp}"]:
            raise Diverged(
                f"{file.path} was loaded when it had {file.size:,} bytes, and has grown since",
                "Have the sender write a marker, or raise source.settle. Load the rest under another name, and "
                "end this job with a retry with --accept-changes.",
            )
        attempt.tell(f"another file has come as {file.name}, and is left for a job of its own")
