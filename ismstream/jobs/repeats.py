"""Detects a job that would deliver another job's rows a second time."""

from collections.abc import Iterable
from functools import cached_property

from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import SourceFile
from ismstream.jobs.source_files import SOURCE_FILES
from ismstream.jobs.target_files import planned_files
from ismstream.model.errors import BadRow, Diverged
from ismstream.state.jobs import Job

_DELIVERED_AT = {"append": "placed", "fail": "published"}  # To overwrite a file again repeats nothing.


class Repeats:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._has_warned = False

    @cached_property
    def _known(self) -> dict[tuple[str | None, object], str]:
        return self._files_of(self._attempt.state.jobs.unfinished(self._attempt.job.task))

    @cached_property
    def _overtaken(self) -> dict[tuple[str | None, object], str]:
        """Of the jobs that have done the same since this one failed."""
        job, unnamed = self._attempt.job, {"source_file": None, "scheduled": False}
        later = self._attempt.state.jobs.succeeded_after(job) if job.attempts > 1 else []
        return self._files_of(one for one in later if vars(one.request) | unnamed == vars(job.request) | unnamed)

    def _files_of(self, others: Iterable[Job]) -> dict[tuple[str | None, object], str]:
        """The other job's id, by a file's name with its stamp, and with its first block's digest."""
        state, known = self._attempt.state, dict[tuple[str | None, object], str]()
        for other in others:
            steps, firsts = state.jobs.steps(other.number), dict[str | None, str]()
            for name, _, digest, _ in state.job_blocks.committed(other.task, other.number):
                firsts.setdefault(name, digest)
            published = {
                planned["source"]
                for planned in planned_files(steps)
                if f"{_DELIVERED_AT.get(planned['if_exists'])} {planned['tag']}" in steps
            }
            for file in steps.get(SOURCE_FILES, {"files": []})["files"]:
                if firsts.get(name := file["name"]) or name in published:
                    known |= {(name, mark): other.id for mark in ((file["size"], file["modified"]), firsts.get(name))}
        return known

    def check_files(self, files: list[SourceFile]) -> None:
        for file in files:
            self.check(file.name, file.stamp)

    def check(self, name: str | None, mark: object) -> None:
        request = self._attempt.job.request
        if request.arrived:  # Its corrected copy may have any name. Only its rows tell.
            found = (id_ for (_, own), id_ in self._known.items() if mark and isinstance(mark, str) and own == mark)
            if other := next(found, None):
                raise BadRow(
                    f"{name} begins with the rows that the job {other} has delivered, and would repeat them",
                    "Send it under the name that it had then, and that job goes on.",
                )
        elif other := self._overtaken.get((name, mark)):
            raise Diverged(
                f"the job {other} has loaded {name} since this one failed, so a retry would repeat its rows",
                "To load it again all the same, run a new job.",
            )
        elif (other := self._known.get((name, mark))) and not self._has_warned:
            cause = f"the job {other} has delivered rows of {name}, and this one would repeat them"
            if request.scheduled:
                raise Diverged(cause, f"Finish that job with `ismstream batch retry {other}`, or move the file.")
            self._attempt.tell(f"warning: {cause}")
            self._has_warned = True
