"""Named points at which a test stops a real process.

With ISMSTREAM_FAULTS set to a folder, a file there that is named after a point arms it:

    kill | stop [PASSES]    send SIGKILL or SIGSTOP to this process once, after PASSES clean passes
    delay SECONDS           sleep for a random time up to SECONDS on every pass

A point that has fired leaves NAME.fired, which holds the process id.
"""

import os
import random
import signal
import time
from collections import Counter
from enum import StrEnum
from pathlib import Path


class Point(StrEnum):
    BEFORE_LEDGER = "producer.before_ledger"
    AFTER_LEDGER = "producer.after_ledger"
    AFTER_PUBLISH = "producer.after_publish"
    BEFORE_RESET = "producer.before_reset"
    AFTER_RESET = "producer.after_reset"
    NUMBERED = "producer.numbered"
    REPLAY_RECORDED = "producer.replay_recorded"
    MAPPED = "processor.mapped"
    ROUTED = "processor.routed"
    RENDERED = "commit.rendered"
    DECIDER_STAGED = "commit.decider_staged"
    BRANCH_STAGED = "commit.branch_staged"
    BRANCH_PREPARED = "commit.branch_prepared"
    BEFORE_DECISION = "commit.before_decision"
    DECIDED = "commit.decided"
    BRANCH_COMMITTED = "commit.branch_committed"
    BEFORE_OFFSET = "commit.before_offset"
    HALVING = "letters.halving"
    LETTERS_STORED = "letters.stored"
    FOLLOWER_STAGED = "follow.staged"
    FOLLOWER_COMMITTED = "follow.committed"
    FILE_ANNOUNCED = "file.announced"
    FILE_STAGED = "file.staged"
    FILE_DECIDED = "file.decided"
    FILE_APPENDING = "file.appending"
    FILE_APPENDED = "file.appended"
    FILE_PUBLISHED = "file.published"
    OBJECT_NOTED = "object.noted"
    OBJECT_COMPLETED = "object.completed"
    TASK_JOINED = "task.joined"
    TASK_DUE = "task.due"
    TASK_RAN = "task.ran"
    JOB_PASSED = "job.passed"
    JOB_COPYING = "job.copying"
    JOB_DELIVERED = "job.delivered"
    JOB_PLACED = "job.placed"
    JOB_PUBLISHED = "job.published"
    JOB_DELETED = "job.deleted"
    JOB_MOVING = "job.moving"
    JOB_MOVED = "job.moved"
    PAUSING = "control.pausing"
    FENCED = "recover.fenced"
    LISTED = "recover.listed"
    SETTLED = "recover.settled"
    VERIFIED = "recover.verified"


FOLDER = Path(os.environ["ISMSTREAM_FAULTS"]) if os.environ.get("ISMSTREAM_FAULTS") else None
_passes: Counter[Point] = Counter()


def reach(point: Point) -> None:
    if FOLDER is not None:
        _fire(FOLDER / point, point)


def _fire(file: Path, point: Point) -> None:
    try:
        action, _, amount = file.read_text().strip().partition(" ")
        if action == "delay":
            time.sleep(random.uniform(0, float(amount)))
            return
        _passes[point] += 1
        if _passes[point] <= int(amount or 0):
            return
        file.unlink()  # Of several processes, only the one that removes the file fires.
    except FileNotFoundError:
        return
    del _passes[point]
    file.with_name(f"{point}.fired").write_text(str(os.getpid()))
    signal.raise_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[action])
