"""What each role counts. The numbers lie in a folder that the processes of one run share."""

import os
import time

import psutil
from prometheus_client import Counter, Gauge, Histogram, values

HEARTBEAT = "ismstream_role_heartbeat_timestamp_seconds"
_SECONDS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60)
_BY_SERVICE = ("role", "service")
_blocks = Counter("ismstream_role_blocks", "Blocks that a role has handled.", _BY_SERVICE, registry=None)
_rows = Counter("ismstream_role_rows", "Rows in those blocks.", _BY_SERVICE, registry=None)
_errors = Counter("ismstream_role_errors", "Errors that a role has met.", (*_BY_SERVICE, "kind"), registry=None)
_starts = Counter("ismstream_role_starts", "Starts of a role's process.", ["role"], registry=None)
_cpu = Counter("ismstream_role_cpu_seconds", "Processor time of a role.", ["role"], registry=None)
_time = Histogram(
    "ismstream_role_block_seconds", "Time to fetch, map or commit a block.", ["role"], buckets=_SECONDS, registry=None
)
_beat = Gauge(HEARTBEAT, "When a role's loop last ran.", ["role"], registry=None, multiprocess_mode="max")
_memory = Gauge(
    "ismstream_role_resident_bytes", "Memory of a role's process.", ["role"], registry=None, multiprocess_mode="max"
)
_role = ""
_beaten = (0.0, 0.0)  # when, and the processor time then


def start_counting(role: str, folder: str) -> None:
    """A role's files bear its name, so its counts go on after a restart."""
    global _role
    os.environ["PROMETHEUS_MULTIPROC_DIR"], _role = folder, role
    values.ValueClass = values.MultiProcessValue(lambda: role)  # type: ignore[no-untyped-call]
    _starts.labels(role).inc()
    beat()


def beat() -> None:
    global _beaten
    if _role and (now := time.time()) > _beaten[0] + 2:
        _beat.labels(_role).set(now)
        _memory.labels(_role).set(psutil.Process().memory_info().rss)
        _cpu.labels(_role).inc((used := time.process_time()) - _beaten[1])
        _beaten = (now, used)


def count_block(service: str, rows: int, started: float) -> None:
    """`started` is by the monotonic clock."""
    if _role:
        _blocks.labels(_role, service).inc()
        _rows.labels(_role, service).inc(rows)
        _time.labels(_role).observe(time.monotonic() - started)


def count_error(service: str, error: Exception) -> None:
    if _role:
        _errors.labels(_role, service, type(error).__name__).inc()
