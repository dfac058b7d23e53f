"""What the workers of one process share: the configuration, the state database and the latest tasks."""

import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ismstream.config.project import Project
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Layout, Topics
from ismstream.model.handlers import forget_handlers
from ismstream.model.hashing import short_hash
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.state.task_watch import TaskWatch
from ismstream.worker.starts import StartQueue


@dataclass(frozen=True)
class Assignment:
    """What the supervisor hands to the workers, again after each change. No worker reads a half-edited file."""

    project: Project
    cluster: Cluster
    revisions: dict[str, int] = field(default_factory=dict)  # that this configuration is new enough for
    layouts: dict[str, Layout] = field(default_factory=dict)  # of each service whose topics exist
    is_alone: bool = False  # No other `run` can serve the project, so a restarted worker takes over at once.
    passing: bool = False  # The workers are there for one job, and fire no schedule.
    is_awaited: bool = False  # The supervisor ends the run once all sources are drained.
    roles: tuple[str, ...] = ()
    metrics: str = ""  # the folder in which the roles count


@dataclass(frozen=True)
class _Served:
    assignment: Assignment
    projects: Mapping[str, tuple[int, Project]]  # by service: a revision, and the configuration that was read for it
    services: Sequence[str]
    partitions: Mapping[str, int]


class Context:
    """One worker process's view of its project, which all its threads read.

    `tasks` and the assignment are values that are replaced whole and never changed, so readers need no lock.
    """

    def __init__(self, assignment: Assignment, listener: socket.socket | None = None) -> None:
        self.cluster = assignment.cluster
        self.passing = assignment.passing
        self.listener = listener
        self.state = State(assignment.project.settings)
        self.stop = threading.Event()
        self.tasks: Mapping[str, Task] = {}
        self.starts = StartQueue()
        self.watch = TaskWatch(self.state.tasks)
        self._served = _Served(assignment, {}, (), {})
        self.follow(assignment)

    def follow(self, assignment: Assignment) -> None:
        """A service keeps its configuration until its task has another revision, which a restore can lower."""
        known = {name: held for name, held in self._served.projects.items() if name in assignment.revisions}
        newer = {name: at for name, at in assignment.revisions.items() if name not in known or at != known[name][0]}
        if newer and self._served.projects:
            forget_handlers(assignment.project.folder)
        configs = {name: assignment.project.services[name] for name in assignment.revisions}
        self._served = _Served(
            assignment,
            projects=known | {name: (revision, assignment.project) for name, revision in newer.items()},
            services=[
                name for name, one in configs.items() if one.enabled and (name in assignment.layouts or one.is_direct)
            ],
            partitions={name: layout.partitions for name, layout in assignment.layouts.items()},
        )

    @property
    def assignment(self) -> Assignment:
        return self._served.assignment

    @property
    def services(self) -> Sequence[str]:
        """Those that are enabled and have their topics."""
        return self._served.services

    @property
    def partitions(self) -> Mapping[str, int]:
        return self._served.partitions

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.cluster)

    def identity(self, *services: str) -> str | None:
        """Of a consumer of these services' topics. It changes with them, since they must then be assigned anew."""
        return (
            short_hash([self.assignment.layouts.get(name) for name in services]) if self.assignment.is_alone else None
        )

    def is_batch(self, service: str) -> bool:
        held = self._served.projects.get(service)
        return held is not None and held[1].services[service].kind == "batch"

    def project_for(self, task: Task) -> Project | None:
        """None until the supervisor has read the configuration again, after an operator's command."""
        revision, project = self._served.projects.get(task.service, (-1, None))
        return project if revision >= task.revision else None
