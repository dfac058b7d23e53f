"""A job's source files: which they are, that they have stopped growing, and that they are still the same."""

from dataclasses import asdict
from functools import partial

from ismstream.files.names import fill_name
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import FileTransfer, SourceFile
from ismstream.jobs.parameters import moment_of
from ismstream.model.errors import Diverged, Misconfigured, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.model.parameters import Parameters
from ismstream.state.jobs import ARRIVED

SOURCE_FILES = "source files"


class SourceFiles:
    def __init__(self, attempt: Attempt, transfer: FileTransfer) -> None:
        self._attempt = attempt
        self._transfer = transfer
        self._config = attempt.service.source

    @property
    def noted(self) -> list[SourceFile]:
        return [SourceFile(**file) for file in self._attempt.steps.get(SOURCE_FILES, {"files": []})["files"]]

    def pattern(self, parameters: Parameters) -> str:
        requested = self._attempt.job.request.source_file
        if not (requested or self._config.file):
            raise Misconfigured("no source file is named", "Give --source-file, or add source.file.")
        return requested or fill_name(str(self._config.file), parameters, moment_of(parameters))

    def choose(self, parameters: Parameters, *, has_begun: bool) -> list[SourceFile]:
        """Once something is delivered, a job keeps to the files that it began with."""
        attempt = self._attempt
        if attempt.job.request.arrived:
            files = self._arrived(has_begun=has_begun)
        else:
            files = self._again() if has_begun else self._find(self.pattern(parameters))
        attempt.note({SOURCE_FILES: {"attempt": attempt.job.attempts, "files": [asdict(file) for file in files]}})
        attempt.progress.files, attempt.progress.total_bytes = len(files), sum(file.size for file in files)
        return files

    def _arrived(self, *, has_begun: bool) -> list[SourceFile]:
        checked = SourceFile(**self._attempt.steps[ARRIVED])
        files = self._again() if has_begun else self._look([checked])
        if [file.stamp for file in files] != [checked.stamp]:
            raise Unavailable(f"{checked.path} has changed since it was checked")
        return files

    def _find(self, pattern: str) -> list[SourceFile]:
        found, path = self._transfer.find(self._config.system, pattern)
        if not (found := self.settled(found)) and not self._config.allow_missing:
            remedy = "Correct the name. If there need not be one, set source.allow_missing: true."
            raise Misconfigured(f"no file matches {path} in {self._config.system}", remedy)
        return found

    def _again(self) -> list[SourceFile]:
        attempt, before = self._attempt, self.noted
        looked = self._look(before)
        same = [file.stamp for file in looked] == [file.stamp for file in before]
        now = {file.name: file for file in (looked if same else self.settled(looked))}
        # A file that grows under the same attempt was not complete. Its earlier rows are compared anyway.
        may_change = attempt.job.accepts_changes or attempt.steps[SOURCE_FILES]["attempt"] == attempt.job.attempts
        for file in before:
            if file.name not in now:
                raise Diverged(f"{file.path} is gone since the job began", "Put it back, or run a new job.")
            if now[file.name].size != file.size and not may_change:
                raise Diverged(
                    f"{file.path} has changed since the job began: {now[file.name].size:,} bytes, not {file.size:,}",
                    "If the rows that were delivered are the same, retry with --accept-changes. Else run a new job.",
                )
        return list(now.values())

    def _look(self, files: list[SourceFile]) -> list[SourceFile]:
        return list(filter(None, map(self._transfer.look, files)))

    def settled(self, files: list[SourceFile]) -> list[SourceFile]:
        """One that is taken away meanwhile is dropped."""
        while young := [file for file in files if file.age < self._config.settle]:
            self._attempt.progress.doing = (
                f"waiting until {young[0].name} has not changed for {self._config.settle:g} s"
            )
            self._attempt.pause(self._config.settle - min(file.age for file in young))
            before, files = files, self._look(files)
            if [file.stamp for file in files] == [file.stamp for file in before]:
                break
        return files

    def delete(self) -> None:
        for file in self.noted if self._config.delete else ():
            self._attempt.progress.doing = f"deleting {file.name}"
            self._attempt.once(f"deleted {file.name}", partial(self._delete, file))

    def _delete(self, file: SourceFile) -> None:
        now = self._transfer.look(file)
        if now is None or now.stamp == file.stamp:
            with self._attempt.landing():
                self._transfer.remove(file)
            reach(Point.JOB_DELETED)
        elif self._attempt.job.accepts_changes:
            self._attempt.tell(f"{file.path} has changed since it was read, and is kept")
        else:
            raise Diverged(
                f"{file.path} has changed since it was read, so it is not deleted",
                "See whether it had been complete. A retry with --accept-changes keeps it and ends the job.",
            )
