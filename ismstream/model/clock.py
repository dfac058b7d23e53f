"""The wall clock that decides dates and how long gaps are held."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from ismstream.model import faults

Clock = Callable[[], float]


def wall_clock() -> float:
    """Seconds since 1970. A test of a real process sets it by writing a time to the fault file `clock`."""
    if faults.FOLDER is not None and (file := faults.FOLDER / "clock").exists():
        return datetime.fromisoformat(file.read_text()).timestamp() + time.time() - file.stat().st_mtime
    return time.time()


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
