"""Batch jobs through the real command, on workers that are already up."""

import filecmp
import json
import os
import shutil
import subprocess
import tempfile
import time
import zipfile
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from benchmarks import flights
from benchmarks.bench import FINGERPRINT, NAMES, compare, peak
from benchmarks.files import CSV, assert_whole, at_commas, psql_to_file
from ismstream.jobs.requests import JobRequests
from ismstream.state.jobs import Request
from ismstream.state.store import State
from tests.file_servers import Place, Vsftpd
from tests.rig import Rig, write_yaml
from tests.scratch import Scratch
from tests.servers import program, until

MILLION = 1_000_000
ROLES = ("producer", "processor", "sink")


@contextmanager
def workers(bench, systems, **services):
    with tempfile.TemporaryDirectory(prefix="ismstream-benchmark-") as folder:
        rig = Rig(Path(folder), bench.kafka)
        rig.environment, rig.forks = dict(os.environ), False
        rig.systems(**systems)
        for name, config in services.items():
            write_yaml(rig.folder / "topics" / f"{name}.yaml", {"kind": "batch", **config})
        run = rig.start()
        try:
            run.logged("started the sink")
            yield rig
        finally:
            run.kill()


def job(rig, service, **request):
    """The seconds from the request to the job's end."""
    project = rig.project
    with State(project.settings) as state:
        desk, started = JobRequests(project, state, "a benchmark"), time.monotonic()
        id_ = desk.request(service, None, Request(**request))
        status = until(lambda: not (now := desk.status(id_)).is_open and now, 1800)
    assert status.state == "succeeded", status.error
    return time.monotonic() - started


def psql(database, command):
    started = time.monotonic()
    subprocess.run([program("psql"), "--no-psqlrc", "--quiet", "--command", command, database.url], check=True)
    return time.monotonic() - started


@contextmanager
def _csv_job(bench, rows):
    source, target = bench.orders(rows), bench.target()
    expected = source.run(FINGERPRINT.format(", ".join(NAMES), "orders"))
    load = {
        "source": {"system": "files", "file": "orders.csv", "settle": "0s"},
        "sinks": {"copy": {"system": "target", "table": "copy"}},
    }

    def checked(seconds):
        assert target.run(FINGERPRINT.format(", ".join(NAMES), "copy")) == expected
        target.run("truncate copy", "checkpoint")
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        psql(source, f"\\copy orders to '{folder}/orders.csv' csv header")
        bench.drop(source)
        with workers(bench, {"files": Place.local(Path(folder)), "target": target}, load=load) as rig:
            by_psql = f"\\copy copy from '{folder}/orders.csv' csv header"
            yield rig, lambda: checked(job(rig, "load")), lambda: checked(psql(target, by_psql))
    bench.drop(target)


def export_job(bench):
    """A table of a million orders to one CSV file, beside psql \\copy"""
    source = bench.orders(MILLION)
    sink = {"system": "files", "file": "orders.csv", "format": CSV, "if_exists": "overwrite"}
    with tempfile.TemporaryDirectory() as folder:
        systems = {"files": Place.local(Path(folder)), "source": source}
        with workers(
            bench, systems, unload={"source": {"system": "source", "table": "orders"}, "sinks": {"out": sink}}
        ) as rig:
            job(rig, "unload")
            by_psql, by_job = compare(
                MILLION, 5, psql=lambda: psql_to_file(source), ismstream=lambda: job(rig, "unload")
            )
        assert_whole(source, [Path(folder, "orders.csv")], at_commas)
    print(f"  {by_job / by_psql:.2f} of psql")


def csv_job(bench):
    """A CSV file of a million orders into PostgreSQL, beside psql \\copy"""
    with _csv_job(bench, MILLION) as (_, ours, theirs):
        ours()
        by_psql, by_job = compare(MILLION, 5, psql=theirs, ismstream=ours)
    print(f"  {by_job / by_psql:.2f} of psql")


def job_memory(bench):
    """Peak memory of that job at one million and at ten million rows"""
    totals = []
    for rows in (MILLION, 10 * MILLION):
        with _csv_job(bench, rows) as (rig, ours, _):
            seconds = ours()
            peaks = {role: peak(rig.runs[0].child(role).pid) for role in ROLES}
        totals.append(sum(peaks.values()))
        print(
            f"  {rows:,} rows: {seconds:.1f} s, MB: {json.dumps({role: round(size) for role, size in peaks.items()})}"
        )
    print(f"  {totals[1] / totals[0]:.2f} times the memory")


def direct(bench):
    """A file of 1 GB from one vsftpd to another, beside curl | curl. The figures are kB a second"""
    with Vsftpd() as first, Vsftpd() as second:
        source, target = first.place(), second.place()
        with (source.folder / "big").open("wb") as file:
            file.writelines(os.urandom(MILLION) for _ in range(1000))

        def checked(seconds):
            assert filecmp.cmp(source.folder / "big", target.folder / "big", shallow=False)
            (target.folder / "big").unlink()
            os.sync()
            return seconds

        def curl():
            command, started = [program("curl"), "--silent", "--show-error", "--noproxy", "*"], time.monotonic()
            urls = [f"ftp://127.0.0.1:{place.server.port}/{place.folder}/big" for place in (source, target)]
            with subprocess.Popen([*command, urls[0]], stdout=subprocess.PIPE) as reader:
                subprocess.run([*command, "--upload-file", "-", urls[1]], stdin=reader.stdout, check=True)
            return checked(time.monotonic() - started)

        move = {"source": {"system": "source", "file": "big", "settle": "0s"}, "sinks": {"out": {"system": "target"}}}
        with workers(bench, {"source": source, "target": target}, move=move) as rig:
            theirs, ours = compare(MILLION, 5, curl=curl, ismstream=lambda: checked(job(rig, "move")))
            print(
                f"  {ours / theirs:.2f} of curl; the worker's peak is {peak(rig.runs[0].child('producer').pid):.0f} MB"
            )


def flight_jobs(bench):
    """The flights of nycflights13: CSV on FTP to MariaDB to a fixed-length file to PostgreSQL"""
    original, middle, last = flights.load(bench.postgres), Scratch(bench.mariadb), Scratch(bench.postgres)
    middle.run(
        f"create table flights ({flights.COLUMNS.replace('timestamptz', 'timestamp null')}, seq bigint primary key)"
    )
    last.run(f"create table flights ({flights.COLUMNS}, seq bigint)")
    names = [column.split()[0] for column in flights.COLUMNS.replace("5, 1", "").split(", ")]
    fixed = {
        "type": "fixed",
        "fields": [{"name": name, "length": 32 if name == "time_hour" else 8} for name in [*names, "seq"]],
    }
    fixed["trailer"] = [{"value": "#DATA_COUNT#", "length": 10}, {"sum": "distance", "length": 12}]
    file = {"system": "ftp", "file": "flights.dat", "format": fixed}
    reading, numbered = {"settle": "0s"}, {name: name for name in names} | {"seq": "#record"}
    services = {
        "load": {
            "source": {"system": "ftp", "file": "flights.csv", "format": {"type": "csv", "null_text": "NA"}, **reading},
            "sinks": {"out": {"system": "middle", "table": "flights", "columns": numbered}},
        },
        "unload": {"source": {"system": "middle", "table": "flights"}, "sinks": {"out": file}},
        "reload": {"source": file | reading, "sinks": {"out": {"system": "last", "table": "flights"}}},
    }
    with Vsftpd() as server, zipfile.ZipFile(distribution("nycflights13").locate_file(flights.ARCHIVE)) as archive:
        place = server.place()
        with (place.folder / "flights.csv").open("wb") as copy:
            shutil.copyfileobj(archive.open("flights.csv"), copy)
        with workers(bench, {"ftp": place, "middle": middle, "last": last}, **services) as rig:
            seconds = ", ".join(f"{name} {job(rig, name):.1f} s" for name in services)
    assert flights.rows(last, "flights") == flights.rows(original, "orders")
    print(f"  {last.count('flights'):,} rows equal the original; {seconds}")
