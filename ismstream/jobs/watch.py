"""Looks at a watched directory, and queues a job for each file that has arrived."""

import posixpath
import re
import time
import uuid

from ismstream.config.project import Project
from ismstream.files.names import is_usable
from ismstream.files.stores.store import Stamp
from ismstream.jobs.file_transfer import FileTransfer
from ismstream.jobs.progress import has_rows
from ismstream.jobs.schedule import due_id
from ismstream.model.clock import wall_clock
from ismstream.model.errors import Unavailable
from ismstream.state.arrivals import Arrival
from ismstream.state.jobs import Job
from ismstream.state.records import DELIVERED, Task
from ismstream.state.store import State

_RETRY_SECONDS = 10.0


class Watch:
    """For the thread of the producer that holds the task. All that it knows for certain is in the state database."""

    def __init__(self, project: Project, state: State, task: Task, owner: str) -> None:
        self._service = project.batch(task.service)
        self._source = self._service.source
        self._state = state
        self._task = task
        self._owner = owner
        self._transfer = FileTransfer(project.settings, project.folder)
        self._settling: dict[str, tuple[Stamp, float]] = {}  # since when each has had its stamp
        self._scheduled: str | None = None
        self._next_look = float("inf") if self._service.schedule else 0.0
        self._takes_new = True  # Between a schedule's times, only the files that were seen then are followed.
        self.trouble: Unavailable | None = None
        self.is_idle = bool(self._service.schedule)

    def close(self) -> None:
        self._transfer.close()

    @property
    def pause(self) -> float:
        return max(0.0, self._next_look - time.monotonic())

    def look_if_due(self) -> None:
        if (scheduled := due_id(self._task.service, self._service, wall_clock())) not in (None, self._scheduled):
            self._scheduled, self._next_look, self._takes_new = scheduled, 0.0, True
        if self.pause:
            return
        self.is_idle, interval = False, self._source.watch or 0
        try:
            self._look()
        except Unavailable as error:
            self.trouble, self._next_look = error, time.monotonic() + min(interval, _RETRY_SECONDS)
            return
        self.is_idle, self._takes_new = not self._settling, not self._service.schedule
        regular = time.monotonic() + interval if self._takes_new else float("inf")
        settled = (since + self._source.settle for _, since in self._settling.values())
        self._next_look = min(regular, max(time.monotonic() + min(interval, 1), min(settled, default=regular)))

    def _look(self) -> None:
        source, arrivals, task = self._source, self._state.arrivals, self._task.id
        under_way = arrivals.under_way(task)  # First, since their jobs may move these files at any moment.
        known = arrivals.present(task)
        files, markers = self._transfer.listing(source.system, str(source.file), source.marker)
        if gone := [one.job for name, one in known.items() if name not in files and name not in under_way]:
            arrivals.change(gone, is_present=False)
        new = {
            name: stamp
            for name, stamp in files.items()
            if name not in under_way
            and (name not in known or known[name].stamp != stamp)
            and (self._takes_new or name in self._settling)
        }
        unusable = [name for name in new if not is_usable(name)]
        before, self._settling = self._settling, {}
        for name in sorted(new.keys() - unusable, key=lambda name: (new[name][1] or 0, name)):
            if self._has_arrived(name, new[name], markers.get(name), known.get(name), before.get(name)):
                self._queue(name, new[name], markers.get(name))
        self.trouble = None
        for name in unusable[:1]:
            self.trouble = Unavailable(
                f"the file {name!a} in {source.system} is not taken",
                "Give it a name in UTF-8, without a backslash or a control character.",
            )

    def _has_arrived(
        self, name: str, stamp: Stamp, marker: Stamp | None, known: Arrival | None, seen: tuple[Stamp, float] | None
    ) -> bool:
        if self._source.marker:
            if marker is None:
                return False
            if known is None or known.marked != marker[1]:
                return True
            # The marker may be that of the file which had this name before.
            if (stamp[1] or 0) > (marker[1] or float("inf")):
                return False
        since = seen[1] if seen and seen[0] == stamp else time.monotonic()
        if time.monotonic() - since >= self._source.settle:
            return True
        self._settling[name] = (stamp, since)
        return False

    def _queue(self, name: str, stamp: Stamp, marker: Stamp | None) -> None:
        shown = re.sub(r"[^A-Za-z0-9_.-]", "_", posixpath.basename(name))[:80]
        id_ = f"{self._task.service}-{shown}-{uuid.uuid4().hex[:8]}"
        seen = {"size": stamp[0], "modified": stamp[1], "marked": marker and marker[1], "arrived_at": wall_clock()}
        self._state.arrivals.add(self._task, self._owner, id_, name, self._to_go_on_from(name), **seen)

    def _to_go_on_from(self, name: str) -> Job | None:
        """A job that failed after it had committed some of an earlier copy's rows."""
        for arrival, job in self._state.arrivals.unfinished(self._task.id, name):
            steps = self._state.jobs.steps(job.number)
            is_open_to_it = job.state == "failed" and not (job.expired or arrival.is_dismissed or DELIVERED in steps)
            if is_open_to_it and has_rows(self._state, job):
                return job
        return None
