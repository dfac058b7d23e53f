"""How far a backfill or a repair is."""

from dataclasses import dataclass

from ismstream.model.clock import iso_time
from ismstream.state.backfills import Backfill
from ismstream.state.records import Task


@dataclass(frozen=True)
class BackfillStatus:
    kind: str  # backfill or repair
    state: str  # running, succeeded, failed or cancelled
    sinks: list[str]
    table: str | None  # that is being read
    rows: int  # read so far
    total: int  # as counted before it began
    share: float
    started_at: str | None
    seconds: float
    error: str | None


def backfill_status(backfill: Backfill, task: Task) -> BackfillStatus:
    parts, started = backfill.plan.parts, backfill.started_at or task.now
    total = sum(part.rows for part in parts)
    return BackfillStatus(
        kind=backfill.plan.kind,
        state=backfill.state,
        sinks=list(dict.fromkeys([*(sink for part in parts for sink in part.sinks), *backfill.plan.completes])),
        table=parts[backfill.part].table if backfill.part < len(parts) else None,
        rows=backfill.rows,
        total=total,
        share=1.0 if backfill.state == "succeeded" else min(0.99, round(backfill.rows / max(1, total), 3)),
        started_at=iso_time(started),
        seconds=round(max(0, (backfill.ended_at or task.now) - started), 1),
        error=backfill.error,
    )
