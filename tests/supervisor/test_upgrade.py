"""A project that the first release left in mid-stream goes on exactly."""

import io
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import psutil

from ismstream.model.faults import Point
from tests.rig import Writer

RELEASE = "2718179"


def test_a_block_in_doubt_and_a_backlog_are_taken_over(rig, scratch, place, kafka, tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "ismstream"], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert archive.returncode == 0, f"this test needs the commit {RELEASE}. Run: git fetch --unshallow"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(released := tmp_path / "released", filter="data")
    source, folder, topic = scratch("postgresql").make_orders(200), place(), f"{rig.prefix}-out"
    first, second = scratch("postgresql").make_copy(), scratch("mysql").make_copy()
    rig.systems(source=source, target=first, second=second, folder=folder)
    file = {"system": "folder", "file": "a.csv", "if_exists": "append"}
    sinks = {"copy": {}, "second": {"system": "second"}, "file": file, "out": {"topic": topic}}
    rig.service(source={"fetch_count": 10}, sinks=sinks)

    rig.arm(Point.DECIDED, "stop 5")
    with Writer(source), (tmp_path / "released.log").open("wb") as log:
        old = subprocess.Popen([sys.executable, *rig.command("run")[1:]], cwd=released, env=rig.environment, stderr=log)
        try:
            rig.fired(Point.DECIDED)
            children = psutil.Process(old.pid).children(recursive=True)
        finally:
            old.kill()
            old.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    assert first.column("select distinct format from ismstream_checkpoint") == [1]
    assert first.count("copy") > second.count("copy")

    rig.deliver()
    assert first.copied() == second.copied() == source.orders()
    assert len(folder.files()["a.csv"].splitlines()) - 1 == len(kafka.records(topic)) == source.count("orders")
    assert rig.cli("verify", "orders").count("equal") == 2
