"""Partners' files: packed fields, the memory that each format takes, and a look at a full directory."""

import json
import os
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from paramiko import SFTPClient
from paramiko.sftp import CMD_NAMES
from sqlalchemy import update

from benchmarks.bench import compare, peak
from benchmarks.jobs import MILLION, ROLES, job, workers
from ismstream.config.format import Format
from ismstream.files.writers.choice import file_writer
from ismstream.jobs.watch import Watch
from ismstream.model.columns import ColumnType, make_table
from ismstream.state.store import State
from ismstream.state.tables import jobs, tasks
from tests.file_servers import OpenSsh, Place, SeaweedFs
from tests.files.test_stores import store_at
from tests.gpg import Gpg
from tests.rig import Rig, write_yaml
from tests.scratch import Scratch

_NUMBERS = ("id", "a", "b", "c")


def _rows(count):
    numbers = pa.arange(0, count)
    columns = [(name, ColumnType("integer", 64), pc.multiply(numbers, at)) for at, name in enumerate(_NUMBERS, 1)]
    note = pc.binary_join_element_wise("note ", numbers.cast(pa.string()), "")
    return make_table([*columns, ("note", ColumnType("text"), note)])


def _fixed(number, **more):
    fields = [{"name": name, "scale": 2, **number} for name in _NUMBERS] + [{"name": "note", "length": 20}]
    return {"type": "fixed", "fields": fields, **more}


PLAIN = _fixed({"length": 11, "type": "decimal", "point": False, "align": "right", "fill": "0"})
PACKED = _fixed({"length": 6, "type": "packed"}, encoding="cp037", record_delimiter="")
_ORDER, *_LINE = PACKED["fields"]
KINDS = {key: value for key, value in PACKED.items() if key != "fields"} | {
    "records": {
        "order": {"fields": [{"value": "H", "length": 1}, _ORDER]},
        "line": {"parent": "order", "inherit": "id", "fields": [{"value": "L", "length": 1}, *_LINE]},
    }
}


def _encoded(count, layout):
    writer, rows = file_writer(Format.model_validate(layout), None), _rows(count)
    return b"".join(writer.content(rows, writer.encode(rows).records, {}))


def _target(bench):
    return Scratch(bench.postgres).make_copy(
        columns=", ".join(f"{name} numeric(11, 2)" for name in _NUMBERS) + ", note text"
    )


def _service(file, sink=None, **source):
    sinks = {"copy": {"system": "target", "table": "copy", **(sink or {})}}
    return {"source": {"system": "files", "file": file, "settle": "0s", **source}, "sinks": sinks}


def _loaded(rig, service, target, count):
    seconds = job(rig, service)
    assert target.run("select count(distinct note), sum(c) from copy") == [(count, 2 * count * (count - 1))]
    target.run("truncate copy", "checkpoint")
    return seconds


def packed_job(bench):
    """A million records of four packed numbers and a text in EBCDIC, beside the same as plain fixed fields"""
    target, layouts = _target(bench), {"plain": PLAIN, "packed": PACKED}
    with tempfile.TemporaryDirectory() as folder:
        for name, layout in layouts.items():
            Path(folder, name).write_bytes(_encoded(MILLION, layout))
        services = {name: _service(name, format=layout) for name, layout in layouts.items()}
        with workers(bench, {"files": Place.local(Path(folder)), "target": target}, **services) as rig:
            _loaded(rig, "plain", target, MILLION)
            runs = {name: lambda name=name: _loaded(rig, name, target, MILLION) for name in layouts}
            plain, packed = compare(MILLION, 5, **runs)
    print(f"  {packed / plain:.2f} of plain")


def _workbook(count, file):
    book = openpyxl.Workbook(write_only=True)
    (sheet := book.create_sheet()).append([*_NUMBERS, "note"])
    for row in _rows(count).to_pylist():
        sheet.append(list(row.values()))
    book.save(file)


def _zip(count, file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("in.csv", _encoded(count, "csv"))


def _peak_of_children(rig, load):
    """PGP runs in a process that is gone at the end."""
    largest, producer = 0, rig.runs[0].child("producer")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(load)
        while not running.done():
            with suppress(psutil.Error, OSError, KeyError):
                largest = max([largest, *(peak(one.pid) for one in producer.children() if "-P" in one.cmdline())])
            time.sleep(0.1)
    return running.result(), largest


def format_memory(bench):
    """Peak memory of a job in each of the partners' formats, at one size and at ten times that"""
    with Gpg() as gpg, SeaweedFs() as s3:

        def saving(make):
            return lambda count, file: file.write_bytes(make(count))

        cases = {
            "packed": (MILLION, saving(lambda count: _encoded(count, PACKED)), _service("in", format=PACKED)),
            "records": (
                MILLION // 2,
                saving(lambda count: _encoded(count, KINDS)),
                _service("in", {"record": "line"}, format=KINDS),
            ),
            "json": (
                300_000,
                saving(lambda count: json.dumps(_rows(count).to_pylist()).encode()),
                _service("in", format="json"),
            ),
            "xlsx": (100_000, _workbook, _service("in", format="xlsx")),
            "zip": (MILLION, _zip, _service("in", format={"type": "csv", "compression": "zip"})),
            "pgp": (
                MILLION,
                saving(lambda count: gpg.send(_encoded(count, "csv"), "-z1")),
                _service("in", format="csv", pgp=gpg.keys),
            ),
            "s3": (MILLION, saving(lambda count: _encoded(count, "csv")), _service("in", format="csv")),
        }
        for name, (size, save, service) in cases.items():
            totals = []
            for count in (size, 10 * size):
                with tempfile.TemporaryDirectory() as folder:
                    save(count, file := Path(folder, "in"))
                    place, target = s3.place() if name == "s3" else Place.local(Path(folder)), _target(bench)
                    if name == "s3":
                        place.save("in", file.read_bytes())
                    with workers(bench, {"files": place, "target": target}, load=service) as rig:
                        seconds, child = _peak_of_children(rig, partial(_loaded, rig, "load", target, count))
                        totals.append(child + sum(peak(rig.runs[0].child(role).pid) for role in ROLES))
                bench.drop(target)
            larger = f"{totals[1] / totals[0]:.2f} times that for ten times the rows"
            print(f"  {name:<8}{size:>10,} rows: {totals[0]:.0f} MB; {larger}, at {count / seconds:,.0f} a second")


def look(bench):
    """A look over SFTP at 10,000 files that are known, beside a bare listing. The figures are files a second"""
    with OpenSsh() as server, tempfile.TemporaryDirectory() as folder:
        rig, place = Rig(Path(folder)), server.place()
        rig.systems(files=place)
        source = {"system": "files", "file": "*.csv", "watch": "1ms", "settle": "0s"}
        write_yaml(
            rig.folder / "topics" / "feed.yaml",
            {"kind": "batch", "source": source, "sinks": {"out": {"system": "files", "file": "out/#SRC_FILE_NAME#"}}},
        )
        for number in range(10_000):
            (place.folder / f"{number}.csv").write_bytes(os.urandom(8))
        project = rig.project
        with State(project.settings) as state:
            state.database.migrate()
            state.tasks.start("feed", project.services["feed"].destinations)
            task = state.tasks.get("feed")
            with state.database.writing() as connection:
                connection.execute(update(tasks).values(owner="a benchmark"))
            with closing(Watch(project, state, task, "a benchmark")) as watch, store_at(place) as store:
                watch.look_if_due()
                with state.database.writing() as connection:  # in place of loading them
                    assert connection.execute(update(jobs).values(state="succeeded")).rowcount == 10_000
                with patch.object(SFTPClient, "_request", autospec=True, side_effect=SFTPClient._request) as requests:
                    _timed(watch.look_if_due)
                kinds = Counter(CMD_NAMES[call.args[1]] for call in requests.call_args_list)
                listing = partial(store.names, store.address.directory)
                bare, ours = compare(
                    10_000, 5, listing=partial(_timed, listing), look=partial(_timed, watch.look_if_due)
                )
            assert not state.tasks.get("feed").due.jobs
    print(f"  {bare / ours:.2f} times as long as the listing; its requests: {dict(kinds)}")


def _timed(action):
    time.sleep(0.01)
    started = time.monotonic()
    action()
    return time.monotonic() - started
