"""Asks the server what a scan must know before it begins."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from ismstream.config.timestamp import TimestampSource
from ismstream.model.clock import Clock
from ismstream.producers.sources.timestamp.reader import TimedRows
from ismstream.producers.sources.timestamp.scans import SECOND, TIMED_SECONDS, Look

_EXACT_SECONDS = 5.0


def window_of(source: TimedRows, config: TimestampSource) -> float:
    if config.window is not None:
        return config.window
    return TIMED_SECONDS if source.session.hides_transactions() else _EXACT_SECONDS


def look_at(source: TimedRows, config: TimestampSource, clock: Clock) -> Look:
    session = source.session
    now, zone = session.clock() or (clock(), None)
    if config.timezone or zone is None:
        own = datetime.fromtimestamp(now, UTC).astimezone(ZoneInfo(config.timezone) if config.timezone else None)
        zone = int((own.utcoffset() or timedelta()).total_seconds())
    zone = zone if config.timezone else min(0, zone)  # It may as well be in UTC, and the earlier clock is the safe one.
    transactions = () if session.hides_transactions() else session.open_transactions()
    look = Look(now, 0 if source.has_zone else zone * SECOND, transactions, latest := source.latest(), latest)
    return replace(look, latest_past=source.latest(look.wall)) if latest and latest > look.wall else look


def start_of(source: TimedRows, config: TimestampSource, look: Look) -> int | None:
    """A time without a zone is on the column's clock, or for a column with a zone in `timezone`."""
    if not isinstance(start := config.start_after, datetime):
        return None
    if start.tzinfo is None:
        start = start.replace(tzinfo=ZoneInfo(config.timezone) if source.has_zone and config.timezone else UTC)
    elif config.timezone and not source.has_zone:
        start = start.astimezone(ZoneInfo(config.timezone)).replace(tzinfo=UTC)
    else:
        start += timedelta(microseconds=look.zone)
    return (start - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) + 1
