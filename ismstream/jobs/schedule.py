"""A service's cron schedule. A job's id names its time, so however many hosts ask for it, there is one."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim

from ismstream.config.batch import BatchService

_GRACE = timedelta(minutes=2)  # for a restart, or for another host to take over


def due_id(name: str, service: BatchService, now: float) -> str | None:
    """The id of the job whose time has just come."""
    if service.schedule is None:
        return None
    zone = service.source.timezone
    moment = datetime.fromtimestamp(now, ZoneInfo(zone) if zone else None)
    # The search leaves its starting second out.
    latest = next(CronSim(service.schedule, moment + timedelta(seconds=1), reverse=True), None)
    if latest is None or not 0 <= now - latest.timestamp() < _GRACE.total_seconds():
        return None
    return f"{name}-{latest.astimezone(UTC):%Y%m%dT%H%MZ}"
