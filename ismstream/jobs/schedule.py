"""A service's cron schedule. A job's id names its time, so however many hosts ask for it, there is one."""

from datetime import UTC

from ismstream.config.batch import BatchService
from ismstream.config.cron import time_come


def due_id(name: str, service: BatchService, now: float) -> str | None:
    """The id of the job whose time has just come."""
    latest = time_come(service.schedule, service.source.timezone, now) if service.schedule else None
    return f"{name}-{latest.astimezone(UTC):%Y%m%dT%H%MZ}" if latest else None
