"""The order rows as files, each of which is read back and compared with the source."""

import subprocess
import tempfile
import time
from decimal import Decimal
from pathlib import Path

from tests.file_servers import Place
from tests.servers import program

_NUMBER = {"type": "integer", "align": "right", "fill": "0"}
CSV = {"type": "csv", "header": False}
FIXED = {
    "type": "fixed",
    "fields": [
        *({"name": name, "length": 10, **_NUMBER} for name in ("seq", "customer_id", "product_id", "qty")),
        {"name": "amount", "length": 10, **_NUMBER, "type": "decimal", "scale": 2},
        {"name": "region", "length": 6},
        {"name": "note", "length": 40},
        {"name": "ordered_at", "length": 17, "type": "date", "format": "yyyyMMddHHmmssSSS"},
    ],
}


def assert_whole(source, files, split):
    count = serials = amounts = 0
    for file in files:
        for fields in map(split, file.read_bytes().splitlines()):
            count, serials, amounts = count + 1, serials + int(fields[0]), amounts + Decimal(fields[4].decode())
    assert [(count, serials, amounts)] == source.run("select count(*), sum(seq), sum(amount) from orders")


def at_commas(line):
    return line.split(b",")


def _by_length(line):
    assert len(line) == sum(field["length"] for field in FIXED["fields"])
    return [line[at : at + 10] for at in range(0, 50, 10)]


def psql_to_file(source):
    with tempfile.TemporaryDirectory() as folder:
        file, started = Path(folder, "orders.csv"), time.monotonic()
        command = f"\\copy orders to '{file}' csv"
        subprocess.run([program("psql"), "--no-psqlrc", "--quiet", "--command", command, source.url], check=True)
        seconds = time.monotonic() - started
        assert_whole(source, [file], at_commas)
    return seconds


def to_files(bench, source, layout):
    with tempfile.TemporaryDirectory() as folder:
        sink = {"file": "#END_SEQ#.dat", "format": layout}
        result = bench.transfer(source, [Place.local(Path(folder))], sink=sink, read={"fetch_count": 10000})
        assert_whole(source, Path(folder).iterdir(), _by_length if layout["type"] == "fixed" else at_commas)
    return result
