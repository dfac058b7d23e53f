"""A job's counts while it runs, with its rate and the time that it has left."""

import time
from collections import deque
from typing import Any

from ismstream.state.jobs import Job
from ismstream.state.store import State

_RATE_SECONDS = 10


class JobProgress:
    def __init__(self, earlier: dict[str, Any]) -> None:
        self.rows: int = earlier.get("rows", 0)
        self.bytes: int = earlier.get("bytes", 0)
        self.files: int = earlier.get("files", 0)
        self.empty_rows: int = earlier.get("empty_rows", 0)
        self.total_bytes: int | None = earlier.get("total_bytes")
        self.dead_letters: int = earlier.get("dead_letters", 0)
        self.has_share = True
        self.total_rows: int | None = None
        self.doing = "starting"
        self.skipped_tasks: list[str] = []
        self._samples: deque[tuple[float, int, int]] = deque()

    def restart(self) -> None:
        """What an earlier attempt did is no part of the rate."""
        self._samples = deque([(time.monotonic(), self.rows, self.bytes)])

    def counts(self) -> dict[str, Any]:
        now, samples = time.monotonic(), self._samples
        samples.append((now, self.rows, self.bytes))
        while len(samples) > 2 and samples[1][0] < now - _RATE_SECONDS:
            samples.popleft()
        seconds = max(now - samples[0][0], 0.1)
        rows_rate, bytes_rate = (
            max(0, self.rows - samples[0][1]) / seconds,
            max(0, self.bytes - samples[0][2]) / seconds,
        )
        done, total, rate = (
            (self.bytes, self.total_bytes, bytes_rate) if self.total_bytes else (self.rows, self.total_rows, rows_rate)
        )
        total = total if self.has_share else None
        return {
            "dead_letters": self.dead_letters,
            **{name: getattr(self, name) for name in ("rows", "bytes", "files", "empty_rows", "total_bytes", "doing")},
            "skipped_tasks": self.skipped_tasks,
            "share": round(min(1, done / total), 4) if total else None,
            "rows_per_second": round(rows_rate),
            "bytes_per_second": round(bytes_rate),
            "seconds_left": round(max(0, total - done) / rate) if total and rate else None,
        }


def final_counts(state: State, job: Job, counts: dict[str, Any]) -> dict[str, Any]:
    """The rows are counted anew, from the blocks that were committed."""
    rows, letters, unmatched, sinks = 0, 0, 0, dict[str, int]()
    for _, count, _, outputs in state.job_blocks.committed(job.task, job.number):
        rows, letters = rows + count, letters + outputs["dead_letters"]
        unmatched += outputs.get("unmatched", 0)
        sinks |= {sink: sinks.get(sink, 0) + output["DATA_COUNT"] for sink, output in outputs["sinks"].items()}
    kept: dict[str, Any] = {
        name: counts[name]
        for name in ("bytes", "files", "empty_rows", "total_bytes", "share", "skipped_tasks")
        if name in counts
    }
    return {**kept, "rows": rows, "dead_letters": letters, "unmatched_rows": unmatched, "sinks": sinks}


def has_rows(state: State, job: Job) -> bool:
    """Whether a target has, or may be about to get, anything of the job."""
    if job.expired:
        return bool(job.counts.get("rows"))
    has_blocks = any(count for _, count, *_ in state.job_blocks.committed(job.task, job.number))
    return has_blocks or any(step.startswith("placed ") for step in state.jobs.steps(job.number))
