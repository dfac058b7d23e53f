"""One service from its source to its sinks."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.console.watch import Sample, Watch
from ismstream.databases.pool import Databases
from ismstream.model.clock import iso_time
from ismstream.model.errors import IsmError
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.sinks.commit.coordinator import xid_prefix
from ismstream.state.arrivals import Arrival
from ismstream.state.jobs import Job
from ismstream.state.journal import Journal
from ismstream.state.records import Entry, Task
from ismstream.worker.context import Context

_RECENT = 12
_FRESH_SECONDS = 1.5


@dataclass(frozen=True)
class PartitionLag:
    partition: int
    messages: int


@dataclass(frozen=True)
class Hop:
    topic: str
    group: str
    partitions: list[PartitionLag] | None  # None while unknown


@dataclass(frozen=True)
class SinkDetail:
    name: str
    system: str | None
    destination: str
    lag_blocks: int
    lag_rows: int


@dataclass(frozen=True)
class RecentBlock:
    number: int
    first_serial: int | None
    last_serial: int | None
    rows: int
    source: str | None
    fetched_at: str
    fate: str


@dataclass(frozen=True)
class InDoubt:
    system: str
    transaction: str


@dataclass(frozen=True)
class ArrivedFile:
    name: str
    size: int
    arrived_at: str
    job: str
    outcome: str
    reason: str | None


@dataclass(frozen=True)
class ServiceDetail:
    status: ServiceStatus
    system: str
    source: str
    unread_rows: int | None
    unpublished_blocks: int
    hops: list[Hop]  # to the processor, then to each lane of sinks
    sinks: list[SinkDetail]
    recent_blocks: list[RecentBlock]
    in_doubt: list[InDoubt] | None  # None while unknown
    notes: list[str]
    trend: list[Sample]
    follows: str = "serial"
    is_verifying: bool = False  # on this host
    arrivals: list[ArrivedFile] | None = None  # the last ones, if it watches a directory


def _destination(sink: Sink) -> str:
    if sink.topic:
        return f"topic {sink.topic}"
    if sink.writes_file:
        return f"file {sink.file or sink.file_handler or 'as at the source'}"
    return (
        "a statement"
        if sink.has_statement
        else f"table {name}"
        if (name := sink.table or sink.table_handler)
        else "every table"
    )


def _recent(entry: Entry, applied: int) -> RecentBlock:
    kinds = {
        "backfill, ": entry.backfill,
        "replay, ": entry.replay_for,
        "late rows, ": entry.late,
        "end of period, ": entry.end_reached,
    }
    fate = next((kind for kind, is_so in kinds.items() if is_so), "") + (
        "applied" if entry.number <= applied else "under way"
    )
    fate = "position moved" if entry.is_move else "void" if entry.void else fate
    return RecentBlock(
        entry.number,
        entry.first_serial,
        entry.last_serial,
        entry.row_count,
        entry.table,
        iso_time(entry.fetched_at),
        fate,
    )


def _arrived(arrival: Arrival, job: Job) -> ArrivedFile:
    words = {"succeeded": "a repeat" if arrival.is_repeat else "loaded", "failed": "rejected", "cancelled": "given up"}
    outcome = "failed" if job.state == "failed" and arrival.is_present else words.get(job.state, job.state)
    return ArrivedFile(arrival.name, arrival.size, iso_time(arrival.arrived_at), job.id, outcome, job.error)


class Details:
    def __init__(self, context: Context, watch: Watch) -> None:
        self._context = context
        self._watch = watch
        self._databases = Databases()
        self._looks: dict[tuple[str, str], tuple[float, Future[Any], Future[Any]]] = {}
        self._prepared: dict[str, set[InDoubt]] = {}
        self._lock = threading.Lock()
        self.verifying: dict[str, threading.Thread] = {}  # by service

    def _lately(self, key: tuple[str, str], look: Callable[[], Any], notes: list[str]) -> Any:
        """A server that is down must not hold the page up, so this gives the last answer that there is."""

        def run(future: Future[Any]) -> None:
            try:
                future.set_result(look())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            asked, newest, before = self._looks.get(key, (0.0, Future(), Future()))
            if not asked or (newest.done() and time.monotonic() > asked + _FRESH_SECONDS):
                # An answer from before a long pause is no answer.
                before = newest if time.monotonic() < asked + 30 else Future()
                asked, newest = time.monotonic(), Future()
                self._looks[key] = (asked, newest, before)
                threading.Thread(target=run, args=[newest], daemon=True).start()
        wait([newest], max(0, asked + 0.4 - time.monotonic()))
        answer = newest if newest.done() else before if time.monotonic() < asked + 3 else Future()
        try:
            return answer.result(0)
        except TimeoutError:
            return None
        except IsmError as error:
            notes.append(str(error))
            return None

    def of(self, name: str) -> ServiceDetail:
        project, state, notes = self._context.assignment.project, self._context.state, list[str]()
        service = project.service(name)
        [status] = project_status(
            replace(project.only([name]), broken={key: text for key, text in project.broken.items() if key == name}),
            state,
        )
        task = state.existing_tasks().get(name)
        blocks = [sink.block for sink in status.sinks]
        first = max(0, min(*blocks, task.last_block - _RECENT), task.last_block - 5000) if task else 0
        entries = list(state.ledger.entries(task.id, first + 1, task.last_block)) if task else []
        sinks = []
        for sink, block in zip(service.sinks, blocks, strict=True):
            lacking, config = (
                [entry for entry in entries if entry.number > block and not entry.void],
                service.sinks[sink],
            )
            sinks.append(
                SinkDetail(
                    sink, config.system, _destination(config), len(lacking), sum(one.row_count for one in lacking)
                )
            )
        source = service.source
        return ServiceDetail(
            *(
                status,
                source.system or "kafka",
                "a query"
                if source.query
                else "its log"
                if source.is_log
                else ", ".join(getattr(source, "topic", ()))
                or str(source.table or source.table_handler or getattr(source, "file", None) or "files"),
            ),
            task.source.backlog.rows if task and status.lag_rows is not None else None,
            sum(entry.number > task.published and not entry.void for entry in entries) if task else 0,
            self._hops(name, service, notes),
            sinks,
            [_recent(entry, min(blocks)) for entry in entries[: -_RECENT - 1 : -1]],
            self._lately((name, "doubt"), lambda: self._in_doubt(task, status), notes) if task else [],
            notes,
            list(self._watch.trends[name]),
            source.follow if service.kind == "deferred" else "jobs",
            name in self.verifying,
            [_arrived(*one) for one in state.arrivals.newest(task.id, _RECENT)]
            if task and source.given("watch")
            else None,
        )

    def _hops(self, name: str, service: Service, notes: list[str]) -> list[Hop]:
        context, cluster = self._context, self._context.cluster
        groups = [cluster.sink_group(name, None if service.commit.two_phase else lane) for lane in service.lanes]
        pairs = [
            (cluster.source_topic(name), cluster.processor_group),
            *((cluster.routed_topic(name), group) for group in groups),
        ]

        def lag(topic: str, group: str, partition: int) -> PartitionLag:
            low, high = context.topics.bounds(topic, partition)
            return PartitionLag(
                partition, high - min(high, max(low, context.topics.committed(group, topic, partition)))
            )

        def look() -> dict[tuple[str, str], list[PartitionLag]]:
            return {pair: [lag(*pair, partition) for partition in range(context.partitions[name])] for pair in pairs}

        can_look = name in context.partitions and "kafka" not in self._watch.down
        found = (self._lately((name, "kafka"), look, notes) if can_look else None) or {}
        return [] if service.is_direct else [Hop(*pair, found.get(pair)) for pair in pairs]

    def _in_doubt(self, task: Task, status: ServiceStatus) -> list[InDoubt]:
        settings, found = self._context.assignment.project.settings, set[InDoubt]()
        for system, sinks in (task.plan.targets or [])[1:]:
            if settings.is_store(system):
                page = Journal(self._context.state.database, task.id, sinks[0]).read()
                found |= {InDoubt(system, str(page.held["xid"]))} if page and page.held else set()
            elif settings.is_database(system):
                with self._databases.get(system, settings.database(system)).session() as session:
                    prefix = xid_prefix(settings.prefix, task.id, system)
                    found |= {InDoubt(system, xid) for xid in session.prepared() if xid.startswith(prefix)}
        # Every commit is in doubt for an instant. One that is seen twice has stayed so.
        before, self._prepared[task.id] = self._prepared.get(task.id, set()), found
        return sorted(found & before if status.state == "running" else found, key=repr)
