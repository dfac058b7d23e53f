"""A job's progress and its result, in words."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from ismstream.cli.common import printable
from ismstream.jobs.requests import JobStatus
from ismstream.model.counted import counted

_LINE_SECONDS = 5


def _amounts(job: JobStatus) -> list[str]:
    amounts = [counted(job.rows, "row")] * bool(job.rows or job.sinks or not job.files)
    return amounts + [f"{decimal(job.bytes)} of {counted(job.files, 'file')}"] * bool(job.files)


def _progress(job: JobStatus) -> str:
    parts = [job.doing or job.state, *_amounts(job)]
    parts += [f"{job.share:.0%}"] if job.share is not None else []
    if job.rows_per_second or job.bytes_per_second:
        parts.append(
            f"{job.rows_per_second:,} rows/s" if job.rows_per_second else f"{decimal(job.bytes_per_second or 0)}/s"
        )
    parts += [f"{timedelta(seconds=job.seconds_left)} left"] if job.seconds_left is not None else []
    return printable(", ".join(parts) + (f"; held up: {job.trouble}" if job.trouble else ""))


@contextmanager
def progress_line(first: JobStatus) -> Iterator[Callable[[JobStatus], None]]:
    """On a terminal one line that changes, and else a new line every few seconds."""
    console, due, told = Console(stderr=True), time.monotonic() + _LINE_SECONDS, len(first.history)
    print(f"job {first.id}", file=sys.stderr, flush=True)

    def show(job: JobStatus) -> None:
        nonlocal due, told
        for event in (event for event in job.history[told:] if event.text.startswith("warning")):
            print(printable(event.text), file=sys.stderr, flush=True)
        told = len(job.history)
        if console.is_terminal:
            live.update(Text(_progress(job)), refresh=True)
        elif job.is_open and time.monotonic() > due:
            due = time.monotonic() + _LINE_SECONDS
            print(_progress(job), file=sys.stderr, flush=True)

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield show


def summary(job: JobStatus) -> str:
    parts = _amounts(job) + [f"{count:,} to {sink}" for sink, count in job.sinks.items() if count != job.rows]
    parts += [counted(job.dead_letters, "dead letter")] * bool(job.dead_letters)
    parts += [f"{job.empty_rows:,} empty rows passed over"] * bool(job.empty_rows)
    parts += [f"{counted(job.unmatched_rows, 'row')} matched no sink"] * bool(job.unmatched_rows)
    lines = [f"job {job.id} {job.state}: {', '.join(parts)}", job.error, job.trouble]
    if job.skipped_tasks:
        lines.append(f"Not run again: {', '.join(job.skipped_tasks)}. For that, set each_attempt: true")
    if job.state in ("failed", "cancelled", "interrupted") or job.is_stuck:
        lines.append(f"To go on: ismstream batch retry {job.id}")
    return "\n".join(filter(None, lines))
