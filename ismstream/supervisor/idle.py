"""Whether a service has anything left to deliver, for `run --until-idle` and for a drain."""

from ismstream.config.service import Service
from ismstream.state.records import CONFIG, MAPPING, PAUSE, SOURCE, Task, lane_origin


def _working_sinks(task: Task, service: Service) -> list[str]:
    return [sink for lane in service.lanes if not task.has_failed(lane_origin(lane), CONFIG) for sink in lane]


def is_delivered(task: Task, service: Service) -> bool:
    """Whether every sink that has not failed has every recorded block that can still reach it, and its post tasks."""
    if service.is_direct or task.mode != "running" or not service.enabled:
        return True
    last = task.last_block
    if task.has_failed(SOURCE):  # Nothing is sent again.
        last = task.published if task.resend.next is None else task.resend.next - 1
    runs_tasks = service.lanes[0][0] in _working_sinks(task, service)
    if (
        runs_tasks
        and task.due.post_tasks_from is not None
        and task.due.post_tasks_from <= min(task.applied(service.sinks))
    ):
        return False
    return all(block >= last or not task.can_map(block + 1) for block in task.applied(_working_sinks(task, service)))


def is_settled(task: Task, service: Service, started: float, since: float) -> bool:
    """Whether nothing more will move: the targets were opened after `started`, the source drained after `since`."""
    sinks = _working_sinks(task, service)
    if not service.enabled:
        return True
    if task.mode != "running":
        return task.mode != "pausing" or task.has_failed(PAUSE, CONFIG)
    if task.due.jobs and not task.has_failed(CONFIG, SOURCE):
        return False
    read = task.has_failed(SOURCE, MAPPING) or (
        (task.source.idle_at or 0) >= since and not (task.due.replay or task.due.backfill)
    )
    seen = all(sink in task.sinks and (task.sinks[sink].seen_at or 0) >= started for sink in sinks)
    if service.is_direct and service.source.given("watch"):
        return read or task.has_failed(CONFIG)
    return not sinks or (read and seen and is_delivered(task, service))
