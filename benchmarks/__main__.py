"""Usage: python -m benchmarks [NAME...]. Every figure is a ratio within one run, since machines differ."""

import os
import sys
import time
from functools import partial
from statistics import median

from benchmarks.backfill import backfill
from benchmarks.bench import FINGERPRINT, MAPPING, NAMES, Bench, compare
from benchmarks.files import CSV, FIXED, psql_to_file, to_files
from benchmarks.flights import flights
from benchmarks.growth import many_blocks, many_jobs, many_tables
from benchmarks.hosts import hosts
from benchmarks.jobs import csv_job, direct, export_job, flight_jobs, job_memory
from benchmarks.log import debezium_sink, log_backlog, log_latency, log_load, log_memory
from benchmarks.mysql_log import mysql_backlog, mysql_memory
from benchmarks.partners import format_memory, look, packed_job
from benchmarks.peers.others import pipe, staged_upsert
from benchmarks.peers.race import SHAPES, race
from benchmarks.scale import idle, latency, start
from benchmarks.topics import topic_backlog, topic_memory

MILLION = 1_000_000
SLOW = (
    "create function pause() returns trigger language plpgsql as $$ begin perform pg_sleep(0.02); return null; end $$",
    "create trigger pause after insert on copy execute function pause()",
)


def memory(bench):
    """Start-up and peak memory at one million and at ten million rows, with kafka: local"""
    totals = []
    for rows in (MILLION, 10 * MILLION):
        source = bench.orders(rows)
        result = bench.copy(source, local=True)
        bench.drop(source)
        totals.append((total := sum(result.megabytes.values()), total - result.megabytes["Kafka"]))
        parts = ", ".join(f"{name} {size:.0f}" for name, size in result.megabytes.items())
        print(f"  {rows:,} rows: start-up {result.start_up:.1f} s, transfer {result.seconds:.1f} s, MB: {parts}")
    print(f"  {totals[1][0] / totals[0][0]:.2f} times the memory; {totals[1][1] / totals[0][1]:.2f} without Kafka")


def two_phase(bench):
    """Two PostgreSQL targets, committed together and apart"""
    source = bench.orders(MILLION)
    together, apart = compare(
        MILLION,
        3,
        two_phase=lambda: bench.copy(source, 2),
        apart=lambda: bench.copy(source, 2, commit={"two_phase": False}),
    )
    print(f"  {together / apart:.2f} of the speed apart")


def parallel(bench):
    """A target that waits 20 ms for each block of 100 rows, at checkpoint 0"""
    source = bench.orders(40_000)

    def workers(count, sink):
        parallel = {"workers": count, "checkpoint": 0}
        return bench.copy(source, setup=SLOW, sink=sink, read={"fetch_count": 100}, parallel=parallel)

    for title, sink in (("copied as they are", {}), ("with one mapped column", {"columns": MAPPING})):
        one, four = compare(40_000, 3, one_worker=partial(workers, 1, sink), four_workers=partial(workers, 4, sink))
        print(f"  {four / one:.2f} times one worker, {title}")


def guard(bench):
    """The late-commit guard on and off, over a backlog in which one serial in a hundred is missing"""
    source = bench.orders(MILLION, gaps=True)
    on, off = compare(
        MILLION, 7, guard_on=lambda: bench.copy(source), guard_off=lambda: bench.copy(source, read={"guard": False})
    )
    print(f"  {on / off:.2f} of the speed without it")


def _piped(bench, source, *, setup=(), staged=False):
    target = bench.target(*setup)
    result = staged_upsert(source, target) if staged else pipe(bench, source, target)
    assert target.run(FINGERPRINT.format(", ".join(NAMES), "copy")) == source.run(
        FINGERPRINT.format(", ".join(NAMES), "orders")
    )
    bench.drop(target)
    return result


def insert(bench):
    """A million orders as they are and with one mapped column, beside the COPY pipe; then `verify` of each copy"""
    source, checks = bench.orders(MILLION), {"plain": [], "mapped": []}

    def ours(name, **options):
        return bench.copy(source, afterwards=lambda rig: checks[name].append(_verified(rig)[0]), **options)

    piped, *speeds = compare(
        MILLION,
        5,
        pipe=partial(_piped, bench, source),
        plain=partial(ours, "plain", sink={}),
        mapped=partial(ours, "mapped"),
    )
    for (name, seconds), speed in zip(checks.items(), speeds, strict=True):
        share = median(seconds) * speed / MILLION
        print(f"  {name}: {speed / piped:.2f} of the pipe; verify takes {share:.2f} of the copy's time")


def update(bench):
    """upsert of keys that are all there, beside psql's COPY into a staging table and the same upsert"""
    source, sink = bench.orders(MILLION), {"operation": "upsert", "key": "seq"}
    filled = [f"insert into copy (seq) select generate_series(1, {MILLION})", "vacuum analyze copy"]
    by_psql, ours = compare(
        MILLION,
        3,
        psql=partial(_piped, bench, source, setup=filled, staged=True),
        ismstream=lambda: bench.copy(source, setup=filled, sink=sink),
    )
    print(f"  {ours / by_psql:.2f} of psql")


def upsert(bench):
    """upsert of new keys, beside insert"""
    source, sink = bench.orders(MILLION), {"columns": MAPPING, "operation": "upsert", "key": "seq"}
    insert, new = compare(MILLION, 7, insert=lambda: bench.copy(source), new_keys=lambda: bench.copy(source, sink=sink))
    print(f"  PostgreSQL: {new / insert:.2f} of insert with new keys")
    insert, new = compare(
        MILLION,
        3,
        insert=lambda: bench.copy_to_mariadb(source),
        new_keys=lambda: bench.copy_to_mariadb(source, sink=sink),
    )
    print(f"  MariaDB: {new / insert:.2f} of insert with new keys")


def failed_rows(bench):
    """One row in 100,000 that only the target's constraint refuses, beside no bad row"""
    source, good = bench.orders(MILLION), "seq % 100000 <> 54321"
    lenient = {"setup": [f"alter table copy add check ({good})"], "commit": {"rollback": "failed_rows"}}
    clean, some = compare(
        MILLION, 3, insert=lambda: bench.copy(source), failed_rows=lambda: bench.copy(source, arrive=good, **lenient)
    )
    print(f"  {some / clean:.2f} of insert")


def files(bench):
    """A million rows as they are to local files, beside psql \\copy to a file"""
    source = bench.orders(MILLION)
    psql, csv, fixed = compare(
        MILLION,
        5,
        psql=lambda: psql_to_file(source),
        csv=lambda: to_files(bench, source, CSV),
        fixed=lambda: to_files(bench, source, FIXED),
    )
    print(f"  CSV: {csv / psql:.2f} of psql; fixed-length: {fixed / csv:.2f} of CSV")
    source.run("update orders set region = '서울', note = '주문 ' || substr(note, 7)", "vacuum full analyze orders")
    csv, fixed = compare(
        MILLION,
        3,
        csv=lambda: to_files(bench, source, CSV | {"encoding": "cp949"}),
        fixed=lambda: to_files(bench, source, FIXED | {"encoding": "cp949"}),
    )
    print(f"  With Korean text in every row, in cp949, fixed-length: {fixed / csv:.2f} of CSV")


def _verified(rig):
    """Its seconds and its peak memory in MB."""
    started, command = time.monotonic(), rig.command("verify", "orders")
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, rig.environment, file_actions=quiet), 0)
    assert status == 0
    return time.monotonic() - started, usage.ru_maxrss / 1024


def growing_rows(bench):
    """Peak memory when 300,000 rows of 100 bytes are followed by 300 of 1 MB in one backlog"""
    source = bench.orders(300_300)
    large = "(select string_agg(md5((seq * 40000 + m)::text), '') from generate_series(1, 32768) m)"
    source.run(f"update orders set note = {large} where seq > 300000")
    print("  MB:", ", ".join(f"{name} {size:.0f}" for name, size in bench.copy(source).megabytes.items()))


def verify(bench):
    """Time and peak memory of `verify` on a true copy of one million and of five million rows"""

    def measure(rig):
        print("  {:.1f} s, {:.0f} MB".format(*_verified(rig)), flush=True)

    for rows in (MILLION, 5 * MILLION):
        source = bench.orders(rows)
        bench.copy(source, afterwards=measure)
        bench.drop(source)


def peers(bench):
    """Beside the COPY pipe, dlt and Kafka Connect"""
    for shape in os.environ.get("ISMSTREAM_SHAPES", " ".join(SHAPES)).split():
        print(f" {shape}", flush=True)
        race(bench, shape)


def baseline(bench):
    """insert, beside the checkout that ISMSTREAM_BASELINE names"""
    source, code = bench.orders(MILLION), os.environ["ISMSTREAM_BASELINE"]
    copy = partial(bench.copy, source, read={"fetch_count": os.environ.get("ISMSTREAM_FETCH_COUNT", 10_000)})
    now, before = compare(MILLION, 7, this=copy, baseline=partial(copy, code=code))
    print(f"  {now / before:.2f} of the baseline")


def main(names):
    cases = [
        insert,
        memory,
        growing_rows,
        two_phase,
        parallel,
        guard,
        update,
        upsert,
        failed_rows,
        files,
        verify,
        flights,
    ]
    cases += [
        csv_job,
        export_job,
        job_memory,
        direct,
        flight_jobs,
        packed_job,
        format_memory,
        look,
        latency,
        start,
        idle,
        peers,
    ]
    cases += [log_backlog, log_load, log_latency, log_memory, debezium_sink, mysql_backlog, mysql_memory]
    cases += [topic_backlog, topic_memory, backfill, hosts, many_tables]
    longest = [many_blocks, many_jobs]  # Each takes hours, so they run only by name.
    known = {case.__name__: case for case in cases + longest + [baseline] * ("ISMSTREAM_BASELINE" in os.environ)}
    if set(names) - set(known):
        sys.exit(f"The benchmarks are: {', '.join(known)}")
    print(f"{os.cpu_count()} cores")
    with Bench() as bench:
        for name in names or [name for name, case in known.items() if case not in longest]:
            print(f"{name}: {known[name].__doc__}", flush=True)
            known[name](bench)


main(sys.argv[1:])
