"""Metrics for Prometheus, and the health checks."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from ismstream.console.watch import Watch
from ismstream.model.errors import IsmError
from ismstream.operations.status import ServiceState, ServiceStatus, SinkStatus, project_status
from ismstream.worker.context import Context
from ismstream.worker.metrics import HEARTBEAT

_SILENCE_SECONDS = 30
_GAUGES: dict[str, tuple[str, Callable[[ServiceStatus], float | None]]] = {
    "lag_rows": ("Rows that have not reached every sink. Absent while unknown.", lambda one: one.lag_rows),
    "lag_seconds": ("For how long the oldest of them has waited. Absent while unknown.", lambda one: one.lag_seconds),
    "blocks_under_way": ("Blocks that are read and not applied.", lambda one: one.blocks_under_way),
    "dead_letters": ("Dead letters that wait for a decision.", lambda one: one.dead_letters),
    "guard_wait_seconds": (
        "For how long the producer has waited for a late commit.",
        lambda one: one.waiting_seconds or 0,
    ),
    "log_held_bytes": (
        "The WAL that the source keeps for the service.",
        lambda one: one.log.held_bytes if one.log else None,
    ),
    "log_margin_bytes": (
        "The WAL that may be written before the source gives the slot up. Absent without a limit.",
        lambda one: one.log.margin_bytes if one.log else None,
    ),
    "log_margin_seconds": (
        "The time until MySQL may purge a binary log that is still unread.",
        lambda one: one.log.expires_at - time.time() if one.log and one.log.expires_at else None,
    ),
    "backfill_share": (
        "How much of a backfill or a repair is read. Absent while there is none.",
        lambda one: one.backfill.share if one.backfill and one.backfill.state == "running" else None,
    ),
    "log_tables_loading": ("Tables whose load is not finished.", lambda one: len(one.log.loading) if one.log else None),
    "failed_jobs": (
        "Failed jobs that nobody has dealt with.",
        lambda one: len(one.failed_jobs) if one.kind == "batch" else None,
    ),
    "file_overdue": (
        "1 if a file was due and has not come.",
        lambda one: one.overdue_since is not None if one.kind == "batch" else None,
    ),
    "config_broken": ("1 if the topic config cannot be used.", lambda one: one.config_error is not None),
}

_OF_SINKS: dict[str, tuple[str, Callable[[SinkStatus], float | None]]] = {
    "sink_lacks_history": ("1 until a backfill has brought a sink its earlier rows.", lambda one: one.lacks_history),
    "verify_differences": (
        "The rows that the last verify has found missing, extra or changed.",
        lambda one: one.verified.differences if one.verified else None,
    ),
    "verify_failed": (
        "1 if the last verify could not run.",
        lambda one: one.verified.outcome == "failed" if one.verified else None,
    ),
    "verify_age_seconds": ("Since the last verify.", lambda one: one.verified.age_seconds if one.verified else None),
}


@dataclass(frozen=True)
class Health:
    ok: bool
    reasons: list[str]  # They name no service, because they need no token.


class Monitoring(Collector):
    def __init__(self, context: Context, watch: Watch) -> None:
        self._context = context
        self._watch = watch
        self._started = time.time()
        self._registry = CollectorRegistry()
        self._roles = MultiProcessCollector(self._registry, context.assignment.metrics)  # type: ignore[no-untyped-call]
        self._registry.register(self)

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statuses, failed = None, dict[str, bool]()
        project, state = self._context.assignment.project, self._context.state
        with suppress(IsmError):
            statuses = project_status(project, state)
            batch = (one.name for one in statuses if one.kind == "batch" and one.state != "new")
            failed = {name: job.state == "failed" for name in batch for job in state.jobs.newest([name], 1)}
        up = GaugeMetricFamily("ismstream_up", "1 if this part answers.", labels=["part"])
        up.add_metric(["state"], statuses is not None)
        up.add_metric(["kafka"], "kafka" not in self._watch.down)
        yield up
        jobs = GaugeMetricFamily(
            "ismstream_last_job_failed", "1 if a service's newest job has failed.", labels=["service"]
        )
        for name, has_failed in failed.items():
            jobs.add_metric([name], has_failed)
        yield jobs
        yield from self._of_services(statuses or [])

    def _of_services(self, statuses: list[ServiceStatus]) -> Iterator[Metric]:
        stuck = ("1 if its work is stuck.", self._watch.stuck)
        for name, (text, read) in {**_GAUGES, "stuck": stuck}.items():
            gauge = GaugeMetricFamily(f"ismstream_{name}", text, labels=["service"])
            for status in statuses:
                if (value := read(status)) is not None:
                    gauge.add_metric([status.name], value)
            yield gauge
        for name, (text, of_sink) in _OF_SINKS.items():
            gauge = GaugeMetricFamily(f"ismstream_{name}", text, labels=["service", "sink"])
            for service, sink in ((one.name, sink) for one in statuses for sink in one.sinks):
                if (value := of_sink(sink)) is not None:
                    gauge.add_metric([service, sink.name], value)
            yield gauge
        states = GaugeMetricFamily(
            "ismstream_service_state", "1 for the state that it is in.", labels=["service", "state"]
        )
        rows = CounterMetricFamily("ismstream_sink_rows", "Rows that a sink has applied.", labels=["service", "sink"])
        late = CounterMetricFamily("ismstream_late_rows", "Rows that were delivered out of order.", labels=["service"])
        for status in statuses:
            for state in get_args(ServiceState):
                states.add_metric([status.name, state], status.state == state)
            for sink in status.sinks:
                rows.add_metric([status.name, sink.name], sink.rows)
            late.add_metric([status.name], status.late_rows)
        yield from (states, rows, late)

    def liveness(self) -> Health:
        """Fails only where a restart could help."""
        families = self._roles.collect()  # type: ignore[no-untyped-call]
        beats = {
            one.labels["role"]: one.value for family in families if family.name == HEARTBEAT for one in family.samples
        }
        silent = [
            role
            for role in self._context.assignment.roles
            if beats.get(role, self._started) < time.time() - _SILENCE_SECONDS
        ]
        return Health(not silent, [f"the {role} is silent" for role in silent])

    def health(self) -> Health:
        """Also fails when work is stuck."""
        stuck = sum(self._watch.stuck(status) for status in self._watch.statuses)
        reasons = self.liveness().reasons + [f"services that are stuck: {stuck}"] * bool(stuck)
        return Health(not reasons, reasons)

    def readiness(self) -> Health:
        """Also fails at the start, and as soon as anything has to be retried."""
        watch = self._watch
        reasons = self.health().reasons + [f"{part} does not answer" for part in list(watch.down)]
        is_starting = len(watch.has_looked) < 2 or any(
            one.state == "new" and not one.config_error for one in watch.statuses
        )
        retrying = sum(status.state == "retrying" for status in watch.statuses)
        reasons += ["it is starting"] * is_starting + [f"services that are retrying: {retrying}"] * bool(retrying)
        return Health(not reasons, reasons)
