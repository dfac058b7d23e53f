"""Whether the file that a service's `due` asks for has come."""

from datetime import datetime
from itertools import islice
from zoneinfo import ZoneInfo

from cronsim import CronSim

from ismstream.config.batch import BatchSource
from ismstream.state.arrivals import Arrivals


def overdue_since(source: BatchSource, arrivals: Arrivals, task: str, now: float) -> float | None:
    """The last time by which a file was due, if none has come for it.

    A file counts for the next such time. But if the one before was missed, and is nearer, the file is late for that.
    """
    if source.due is None:
        return None
    moment = datetime.fromtimestamp(now, ZoneInfo(source.timezone) if source.timezone else None)
    last, previous, earlier = (time.timestamp() for time in islice(CronSim(source.due, moment, reverse=True), 3))
    if (newest := arrivals.latest_time(task)) is None or newest <= previous:
        return last
    on_time = arrivals.latest_time(task, before=previous)
    was_missed = on_time is not None and on_time <= earlier
    return last if was_missed and newest <= (previous + last) / 2 else None
