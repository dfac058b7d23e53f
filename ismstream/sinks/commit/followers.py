"""Gives a lane's topics the block that its other targets committed just before a pause shut the lane out."""

import logging
from contextlib import closing

from ismstream.kafka.cluster import Cluster
from ismstream.kafka.stored_blocks import StoredBlocks
from ismstream.kafka.topics import Topics
from ismstream.model.block import Block
from ismstream.model.errors import Diverged, IsmError, Superseded, Unavailable
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.checkpoint import Checkpoints, tokens_in
from ismstream.sinks.commit.coordinator import Coordinator
from ismstream.sinks.delivery import make_delivery
from ismstream.sinks.job_admission import JobAdmission
from ismstream.sinks.progress import ProgressReporter
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Entry, Task, is_current

log = logging.getLogger("ismstream")


def complete_followers(
    context: TargetContext, coordinator: Coordinator, checkpoints: Checkpoints, dead_letters: DeadLetterStore
) -> None:
    """Commits to each follower the block that the other targets have and it lacks, if there is one.

    What only an operator can correct must not hold a pause up. The follower then stays behind, and `task pause` fails.
    """
    task, state, cluster = context.task, context.state, context.cluster
    assert task is not None and state is not None and cluster is not None
    followers = {sink for target in coordinator.targets if target.follows for sink in target.sinks}
    number = min((at.block for sink, at in checkpoints.items() if sink not in followers), default=0)
    lacking = frozenset(sink for sink in followers if checkpoints[sink].block == number - 1)
    if not lacking or (entry := state.ledger.get(task.id, number)) is None or entry.void:
        return
    try:
        block, progress = _routed(cluster, task, entry, context.service.routing), ProgressReporter(state, task)
        while lacking:
            delivery = make_delivery(entry, block, coordinator.together(lacking), dead_letters)
            delivery = JobAdmission(state, task).with_job(delivery) if context.service.kind == "batch" else delivery
            moved = coordinator.commit(delivery)
            dead_letters.confirm(tokens_in(moved), {sink: at.block for sink, at in moved.items()})
            progress.add(delivery, moved)
            progress.flush(now=True)
            lacking -= delivery.sinks
    except (Unavailable, Superseded):
        raise
    except IsmError as error:
        log.warning("%s: %s gets block %d only after the pause: %s", task.service, ", ".join(lacking), number, error)


def _routed(cluster: Cluster, task: Task, entry: Entry, routing: str) -> Block:
    """The lane's offset has not passed a block that one of its sinks lacks."""
    topics, topic = Topics(cluster), cluster.routed_topic(task.service)
    if layout := topics.layouts([task.service]).get(task.service):
        partition = entry.number % layout.partitions
        start = topics.committed(cluster.sink_group(task.service, None), topic, partition)
        with closing(StoredBlocks(cluster, topic, f"{cluster.prefix}.{task.service}.pause")) as stored:
            for block in stored.whole(partition, max(start, 0)):
                if (block.task, block.routing) == (task.id, routing) and is_current(block, entry):
                    return block
    raise Diverged(f"{topic} does not have it as the sinks now map it")
