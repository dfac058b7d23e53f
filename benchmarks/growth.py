"""Whether a project's state, topics, memory, open files and `status` level off under many blocks, jobs or tables."""

import os
import statistics
import time
from contextlib import suppress

import psutil

from benchmarks.scale import project
from ismstream.jobs.requests import JobRequests
from ismstream.state.jobs import Request
from ismstream.state.store import State
from tests.file_servers import Place
from tests.rig import write_yaml
from tests.scratch import Scratch
from tests.servers import until

_SAMPLES, _SERVICES, _TABLES = 10, 8, 1000
# The defaults keep a week, which no run lasts.
_KEPT = {"ledger_retention": "30s"}
_TOPIC = {"config": {"retention.ms": "30000", "segment.ms": "10000"}}


def _megabytes(files):
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total / 2**20


class _Table:
    """Prints a line for each sample."""

    def __init__(self, bench, rig, unit, service):
        self._rig, self._service, self._before = rig, service, (time.monotonic(), 0)
        self._topics = bench.kafka.host.broker.folder / "data"
        print(f"  {unit:>10}  a second  state MB  topics MB  memory MB  open files  status ms")

    def _status_time(self):
        started = time.monotonic()
        self._rig.status(self._service)
        return 1000 * (time.monotonic() - started)

    def sample(self, count):
        rate = (count - self._before[1]) / (time.monotonic() - self._before[0])
        family = [psutil.Process((run := self._rig.runs[-1]).process.pid), *run.children()]
        state = _megabytes(self._rig.project.home.glob("state.db*"))
        topics = _megabytes(self._topics.glob(f"{self._rig.prefix}.*/*.log"))
        memory, files = sum(one.memory_full_info().pss for one in family) / 2**20, sum(one.num_fds() for one in family)
        status = statistics.median(self._status_time() for _ in range(9))
        line = f"{count:12,}{rate:10,.0f}{state:10.1f}{topics:11.1f}{memory:11.0f}{files:12}{status:11.1f}"
        print(line, flush=True)
        self._before = time.monotonic(), count


def many_blocks(bench):
    """ISMSTREAM_BLOCKS blocks of one row, a million by default, with 30 s kept in the ledger and the topics"""
    count = int(os.environ.get("ISMSTREAM_BLOCKS", 1_000_000))
    source, target = bench.orders(count), bench.target()
    with project(bench, source, target) as rig:
        rig.configure(**_KEPT)
        rig.service(source={"fetch_count": 1}, topic=_TOPIC)
        rig.start()
        until(lambda: rig.status()["serial"])
        table = _Table(bench, rig, "blocks", "orders")
        for goal in range(count // _SAMPLES, count + 1, count // _SAMPLES):
            while (serial := rig.status()["serial"]) < goal:
                assert rig.status()["state"] == "running"
                time.sleep(1)
            table.sample(serial)
    assert target.run("select count(*), sum(seq) from copy") == source.run("select count(*), sum(seq) from orders")


def many_jobs(bench):
    """ISMSTREAM_JOBS jobs of one row in eight services, 100,000 by default, with 30 s kept in the same way"""
    count = int(os.environ.get("ISMSTREAM_JOBS", 100_000))
    target, names = Scratch(bench.postgres).make_copy(columns="n integer"), [f"load{n}" for n in range(_SERVICES)]
    with project(bench, target, target) as rig:
        rig.configure(**_KEPT)
        rig.systems(source=(place := Place.local(rig.folder / "in")))
        (place.folder / "one.csv").write_text("n\n1\n")
        config = {"kind": "batch", "source": {"system": "source", "file": "one.csv"}, "topic": _TOPIC}
        for name in names:
            sinks = {"copy": {"system": "target", "table": "copy"}}
            write_yaml(rig.folder / "topics" / f"{name}.yaml", config | {"sinks": sinks})
        rig.start()
        rig.reaches("running", names[-1])
        table, asked = _Table(bench, rig, "jobs", names[0]), 0
        with State(rig.project.settings) as state:
            requests = JobRequests(rig.project, state, "a benchmark")
            for goal in range(count // _SAMPLES, count + 1, count // _SAMPLES):
                while (done := target.count("copy")) < goal:
                    while asked < min(count, done + 10 * _SERVICES):
                        asked += 1
                        requests.request(names[asked % _SERVICES], f"job{asked}", Request())
                    assert not rig.status(names[0])["failed_jobs"]
                    time.sleep(1)
                table.sample(done)
    assert target.count("copy") == count


def many_tables(bench):
    """One service that mirrors 1,000 tables from PostgreSQL's log: the first load, then ten updates of every row"""
    source, target = Scratch(bench.logical), Scratch(bench.logical)
    names = [f"t{n}" for n in range(_TABLES)]
    rows = "select n as id, 0 as version, md5(n::text) as note from generate_series(1, 100) n"
    source.run(*(f"create table {name} as {rows}; alter table {name} add primary key (id)" for name in names))

    def has(version):
        time.sleep(0.3)
        status = rig.status()
        assert status["state"] != "failed", status["error"]
        return min(sink["rows"] for sink in status["sinks"]) >= 100 * _TABLES * (version + 1)

    with project(bench, source, target) as rig:
        rig.configure(**_KEPT)
        rig.log_service(topic=_TOPIC)
        rig.start()
        table = _Table(bench, rig, "changes", "orders")
        for version in range(_SAMPLES + 1):
            source.run(*(f"update {name} set version = {version}" for name in names if version))
            until(lambda version=version: has(version), 900)
            table.sample(100 * _TABLES * (version + 1))
    every = " union all ".join(f"select id, version, note from {name}" for name in names)
    fingerprint = f"select count(*), sum(hashtext(t::text)::bigint) from ({every}) t"
    assert target.run(fingerprint) == source.run(fingerprint)
