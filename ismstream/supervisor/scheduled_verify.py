"""Runs `ismstream verify` at each service's `verify_schedule`, as a process, for one service at a time."""

import logging
import subprocess
import sys
import time
from contextlib import suppress

from ismstream.config.cron import time_come
from ismstream.config.project import Project
from ismstream.model.clock import wall_clock
from ismstream.model.errors import IsmError
from ismstream.state.records import Task
from ismstream.state.store import State

log = logging.getLogger("ismstream")
_LOOK_SECONDS = 2


class ScheduledVerify:
    def __init__(self) -> None:
        self._asked: dict[str, float] = {}  # the last time that has come, by service
        self._waiting: list[str] = []
        self._running: tuple[str, subprocess.Popen[bytes]] | None = None
        self._look_due = 0.0

    def tend(self, project: Project, tasks: dict[str, Task]) -> None:
        if time.monotonic() < self._look_due:
            return
        self._look_due = time.monotonic() + _LOOK_SECONDS
        for name, service in project.services.items():
            schedule = service.verify_schedule if service.enabled and name in tasks else None
            if (
                due := schedule and time_come(schedule, service.source.timezone, wall_clock())
            ) and name not in self._waiting:
                self._claim(project, tasks[name], due.timestamp())
        if self._running and (status := self._running[1].poll()) is not None:
            outcome = (
                "has found something. `ismstream status` has it"
                if status
                else "has ended. `ismstream status` has its result"
            )
            log.log(
                logging.WARNING if status else logging.INFO, "%s: the scheduled verify %s", self._running[0], outcome
            )
            self._running = None
        if self._waiting and not self._running:
            name, quiet = self._waiting.pop(0), subprocess.DEVNULL  # Its output has values of rows.
            command = [sys.executable, "-m", "ismstream", "-C", str(project.folder), "verify", name, "--limit", "0"]
            self._running = name, subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)

    def _claim(self, project: Project, task: Task, due: float) -> None:
        if self._asked.get(task.service) != due:
            with suppress(IsmError), State(project.settings) as state:
                self._waiting += [task.service] * state.verifications.claim(task.id, due)
                self._asked[task.service] = due

    def close(self) -> None:
        if self._running:
            self._running[1].terminate()
