"""Completes a pause: shuts the sinks out, settles prepared transactions, and gives topics the block that they lack."""

from contextlib import closing

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.kafka.cluster import Cluster
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.commit.followers import complete_followers
from ismstream.sinks.commit.startup import LaneStartup
from ismstream.sinks.target import TargetContext
from ismstream.state.identity import check_not_copied
from ismstream.state.records import PAUSE, Task
from ismstream.state.sink_names import former_names
from ismstream.state.store import State
from ismstream.worker.context import Context
from ismstream.worker.threads import TICK, Worker


def fence_sinks(
    project: Project, state: State, name: str, databases: Databases, cluster: Cluster, revision: int | None = None
) -> int:
    """Returns the last block that any sink has."""
    service, furthest = project.services[name], 0
    state.tasks.start(name, service.destinations, revision)
    for lane in service.lanes:
        check_not_copied(project, task := state.tasks.get(name))
        former_names({sink: at.destination for sink, at in task.sinks.items()}, service.destinations)
        context = TargetContext(project, name, databases, task, state, cluster)
        dead_letters = DeadLetterStore(state.letters, task, service)
        coordinator, checkpoints = LaneStartup(context, lane).open(dead_letters, to_pause=True)
        with closing(coordinator):
            complete_followers(context, coordinator, checkpoints, dead_letters)
        furthest = max(furthest, *(max([at.block, *at.ahead]) for at in checkpoints.values()))
    return furthest


class PauseWorker(Worker):
    def __init__(self, context: Context, task: Task, project: Project, databases: Databases) -> None:
        super().__init__(context, task, project, PAUSE)
        self._databases = databases

    def drop_after_error(self) -> None:
        pass

    def step(self) -> None:
        name, revision = self.task.service, self.task.revision
        if self.state.tasks.get(name).revision == revision:
            furthest = fence_sinks(self.project, self.state, name, self._databases, self.context.cluster, revision)
            self.state.pausing.settled(self.task, furthest)
        self.stop.wait(TICK)
