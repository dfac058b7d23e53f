"""A job's pre and post tasks. One that has succeeded is not repeated, unless it asks for that."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from ismstream.config.batch import JobTask
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.parameters import Stage, moment_of, used_by_task
from ismstream.model.errors import IsmError, Misconfigured
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash
from ismstream.model.parameters import Parameters
from ismstream.tasks.runner import TaskRunner

PRE_TASKS = "pre tasks"  # the step that is noted once all of them have run, with the attempt's number
_OF_SOURCE = {"SRC_FILE_NAME", "SRC_FILE_STEM", "SRC_FILE_PATH"}
_OF_TARGET = {"TGT_FILE_NAME", "FILE_SIZE"}


def run_tasks(
    attempt: Attempt,
    runner: TaskRunner,
    stage: Stage,
    common: Parameters,
    outputs: Mapping[str | None, Sequence[Parameters]],
    *,
    is_past: bool = False,
) -> None:
    """`outputs` has the parameters of each source, for each sink and under None for a task that names no sink.

    With `is_past` it is too late for a task that has been added or changed.
    """
    tasks = attempt.service.pre_tasks if stage == "pre" else attempt.service.post_tasks
    texts = [task.fingerprint for task in tasks]
    for number, task in enumerate(tasks, 1):
        used, each = used_by_task(task, attempt.project.settings), outputs[task.sink]
        # One that names a file runs for each.
        by = [name for name, names in (("SRC_FILE_PATH", _OF_SOURCE), ("TGT_FILE_NAME", _OF_TARGET)) if used & names]
        runs = {tuple(own.get(name) for name in by): own for own in each} if by else {(): next(iter(each), {})}
        for files, own in runs.items():
            # By what it says and not by its place, which a correction may change.
            key = short_hash(
                attempt.job.task,
                attempt.job.number,
                stage,
                task.fingerprint,
                texts[:number].count(task.fingerprint),
                files,
            )
            name, parameters = f"{stage} task {number} ({task.kind})", {**common, **own, "IDEMPOTENCY_KEY": key}
            step = f"task {key} {attempt.job.attempts}" if task.each_attempt else f"task {key}"
            if task.each_attempt or stage == "post" or not (is_past or step in attempt.steps):
                attempt.once(step, partial(_run, attempt, runner, name, task, parameters))
            elif attempt.steps.get(step) != attempt.job.attempts and name not in attempt.progress.skipped_tasks:
                attempt.progress.skipped_tasks.append(name)
                why = "it has run before" if step in attempt.steps else "the job has begun without it"
                attempt.tell(f"{name} is skipped, because {why}. each_attempt: true would run it again")


def _run(attempt: Attempt, runner: TaskRunner, name: str, task: JobTask, parameters: Parameters) -> int:
    """Returns the attempt in which it ran."""
    servers = [str(parameters["server"])] if "server" in parameters else []
    with attempt.landing():
        attempt.progress.doing, attempt.task_until = name, time.monotonic() + task.timeout + 5
    reach(Point.TASK_DUE)
    try:
        runner.run(
            task, {key: value for key, value in parameters.items() if key != "server"}, moment_of(parameters), servers
        )
    except IsmError as error:  # It may not be safe to repeat, so it is left to a person's retry.
        raise Misconfigured(f"{name}: {error.cause}", error.remedy) from error
    reach(Point.TASK_RAN)
    return attempt.job.attempts
