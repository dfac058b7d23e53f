"""A schedule in cron's five fields."""

from datetime import datetime, timedelta
from typing import Annotated
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator

from ismstream.config.values import Text

_GRACE_SECONDS = 120  # for a restart, or for another host to take over


def _cron(text: str) -> str:
    try:
        if len(text.split()) != 5:
            raise CronSimError("it needs five fields")
        next(CronSim(text, datetime(2000, 1, 1)))
    except (CronSimError, StopIteration) as error:
        why = str(error).lower() or "that time never comes"
        raise ValueError(f'{why}. Write minute, hour, day, month and weekday, such as "30 2 * * mon-fri"') from None
    return text


Cron = Annotated[Text, AfterValidator(_cron)]


def time_come(schedule: str, zone: str | None, now: float) -> datetime | None:
    """The schedule's time that has just come."""
    moment = datetime.fromtimestamp(now, ZoneInfo(zone) if zone else None)
    # The search leaves its starting second out.
    latest = next(CronSim(schedule, moment + timedelta(seconds=1), reverse=True), None)
    return latest if latest is not None and 0 <= now - latest.timestamp() < _GRACE_SECONDS else None
