import hashlib
import os
import random
import stat
import time

import pytest

from ismstream.jobs.attempt import Attempt
from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from tests.servers import until

KINDS = ["local", "pyftpdlib", "vsftpd", "openssh"]
BYTES = bytes.fromhex("000a0d0aff")


def put(where, **files):
    for name, data in files.items():
        write(where, name, data)


def write(where, name, data=b"x"):
    (path := where.folder / name).parent.mkdir(parents=True, exist_ok=True, mode=0o777)
    path.write_bytes(data)


@pytest.fixture
def ends(depot, place):
    depot.systems(source=(source := place()), target=(target := place()))
    return source, target


@pytest.mark.parametrize("kind", KINDS)
def test_matching_files_arrive_unchanged_and_are_deleted(depot, place, kind):
    depot.systems(source=(source := place(kind)), target=(target := place(kind)))
    data = {"b.dat": BYTES * 200_000, "a [1].dat": b"", "한글.dat": BYTES}
    for name, content in (data | {".hidden.dat": b"h", "c.txt": b"c", "sub.dat/d.dat": b"d"}).items():
        write(source, name, content)
    depot.service(source={"file": "*.dat", "delete": True})
    job = depot.run()
    assert target.files() == data
    assert source.names() == [".hidden.dat", "c.txt", "sub.dat/d.dat"]
    assert (job.files, job.bytes) == (3, 1_000_005)
    assert "no file matches" in depot.fails().error
    depot.service(source={"file": "*.dat", "allow_missing": True})
    assert depot.run().files == 0


# The request, the system's directory, the config's name, whether paths may be absolute, and what is read.
SOURCES = [
    ("/snd/biz/in.dat", "/snd", "in_r.txt", True, "snd/biz/in.dat"),
    ("snd/biz/in.dat", "/snd", "in_r.txt", True, "snd/snd/biz/in.dat"),
    ("biz/in.dat", "/snd", "inpu_r.txt", True, "snd/biz/in.dat"),
    ("in.dat", "/snd", "in_r.txt", True, "snd/in.dat"),
    ("/snd/biz/in.dat", "/snd/biz", "in_r.txt", True, "snd/biz/in.dat"),
    ("/snd/biz/in.dat", "/snd/biz", "in_r.txt", False, "snd/biz/snd/biz/in.dat"),
    (None, "/snd/biz", "in_r.txt", True, "snd/biz/in_r.txt"),
    ("*.dat", "/snd/biz", "in_r.txt", True, "snd/biz/in.dat"),
    (None, "/snd/biz", "*.dat", True, "snd/biz/in.dat"),
]


@pytest.fixture
def ftp(file_server):
    """A server whose root the path tables have to themselves."""
    server = file_server("pyftpdlib", without=("STAT",))

    def system(directory, absolute):
        url = f"ftp://{server.user}@127.0.0.1:{server.port}{directory}"
        return {"url": url, "absolute_paths": absolute, **server.options}

    return server.root, system


@pytest.mark.parametrize(("requested", "directory", "configured", "absolute", "read"), SOURCES)
def test_the_source_path_table(depot, place, ftp, requested, directory, configured, absolute, read):
    root, system = ftp
    for path in {row[-1] for row in SOURCES}:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)
    depot.systems(source=system(directory, absolute), target=(target := place()))
    depot.service(source={"file": configured})
    depot.run(source_file=requested)
    assert target.files() == {read.rpartition("/")[2]: read.encode()}


@pytest.mark.parametrize(
    ("requested", "directory", "configured", "absolute", "written"),
    [
        (*(text and text.replace("snd", "rcv") for text in row[:3]), row[3], row[4].replace("snd", "rcv"))
        for row in SOURCES[:7]
    ],
)
def test_the_target_path_table(depot, place, ftp, requested, directory, configured, absolute, written):
    root, system = ftp
    (root / written).parent.mkdir(parents=True, exist_ok=True)
    write(source := place(), "from.dat", mark := os.urandom(8))
    depot.systems(source=source, target=system(directory, absolute))
    depot.service(source={"file": "from.dat"}, sinks={"out": {"file": configured, "if_exists": "overwrite"}})
    depot.run(target_file=requested)
    assert [
        str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and path.read_bytes() == mark
    ] == [written]


def test_paths_that_are_refused(depot, ends):
    source, target = ends
    write(source, "in.dat")
    depot.service(source={"file": "in.dat"})
    assert "no file matches" in depot.fails(source_file="snd/biz/in.dat").error
    assert "has no directory for" in depot.fails(target_file="rcv/biz/in.dat").error
    for request in (
        {"target_file": "*.dat"},
        {"target_file": "../x"},
        {"source_file": "../x"},
        {"source_file": "a\nDELE b"},
    ):
        with pytest.raises(WrongCall, match="-file: write"):
            depot.request(**request)
    write(source, "in\r\nDELE x.dat")
    assert "control character" in depot.fails(source_file="in*").error
    assert target.names() == []
    depot.service(source={"file": "in.dat"}, sinks={"out": {"file": "*.dat"}})
    with pytest.raises(WrongCall, match="wildcards"):
        depot.request()


def test_a_name_with_a_line_break_on_ftp_sends_no_command(depot, place):
    depot.systems(source=(source := place("pyftpdlib")), target=(target := place("pyftpdlib")))
    put(source, **{"a\r\nDELE keep.txt": b"1", "ab": b"2", "keep.txt": b"3"})
    depot.service(source={"file": "a*"})
    depot.run()
    assert (target.names(), len(source.names())) == (["ab"], 3)


def test_a_file_is_never_its_own_target(depot, ends):
    write(ends[0], "in.dat")
    depot.service(
        source={"file": "in.dat", "delete": True}, sinks={"out": {"system": "source", "if_exists": "overwrite"}}
    )
    assert "is a source file itself" in depot.fails().error
    assert ends[0].names() == ["in.dat"]


def test_an_existing_target_is_kept_replaced_or_added_to(depot, ends):
    source, target = ends
    put(source, b=b"2", a=b"1")
    put(target, all=b"0")
    depot.service(source={"file": "a"}, sinks={"out": {"file": "all"}})
    assert "exists already" in depot.fails().error
    depot.service(source={"file": "?"}, sinks={"out": {"file": "all", "if_exists": "overwrite", "permissions": "640"}})
    assert "several source files" in depot.fails().error
    depot.run(source_file="b")
    assert (target.files(), stat.S_IMODE((target.folder / "all").stat().st_mode)) == ({"all": b"2"}, 0o640)
    depot.service(source={"file": "?"}, sinks={"out": {"file": "all", "if_exists": "append"}})
    depot.run()
    assert target.files() == {"all": b"212"}


@pytest.mark.parametrize("first", [0, 1])
def test_of_two_failed_jobs_only_one_delivers_the_file(depot, ends, first):
    source, target = ends
    depot.service(source={"file": "a"})
    failed = [depot.fails(), depot.fails()]
    put(source, a=b"1")
    depot.retry(failed[first])
    (target.folder / "a").unlink()
    assert "a retry would repeat" in depot.retry(failed[1 - first], "failed").error and not target.names()


def test_a_copy_that_has_begun_is_not_appended_after_another_job_s(depot, ends):
    source, target = ends
    put(source, a=b"1")
    depot.service(source={"file": "a"}, sinks={"out": {"file": "all", "if_exists": "append"}})
    depot.rig.arm(Point.JOB_DELIVERED)
    depot.rig.cli("batch", "run", "load", "--id", "one", status=-9)
    depot.desk(lambda desk: desk.cancel("one"))
    job = depot.ended("one", "cancelled")
    depot.run()
    assert "a retry would repeat" in depot.retry(job, "failed").error and target.files()["all"] == b"1"


def test_a_retry_runs_a_new_pre_task_and_awaits_its_handler(depot, ends):
    depot.service(source={"file": "a"})
    job = depot.fails()
    (depot.rig.folder / "fetching.py").write_text(
        f"async def fetch(parameters):\n    open({str(ends[0].folder / 'a')!r}, 'w').close()\n"
    )
    depot.service(source={"file": "a"}, pre_tasks=[{"handler": "fetching:fetch"}])
    depot.retry(job)
    assert ends[1].names() == ["a"]


def test_no_archive_is_appended_to_another(depot, ends):
    source, target = ends
    put(source, **{"a.zip": b"1", "b.zip": b"2"})
    depot.service(source={"file": "*.zip"}, sinks={"out": {"file": "all.zip", "if_exists": "append"}})
    assert "could no longer be read" in depot.fails().error and not target.names()
    depot.run(source_file="a.zip")
    job = depot.fails(source_file="b.zip")
    assert "could no longer be read" in job.error
    (target.folder / "all.zip").rename(target.folder / "earlier.zip")
    depot.retry(job)
    assert target.files() == {"earlier.zip": b"1", "all.zip": b"2"}


def test_ascii_mode_changes_line_ends_and_passes_the_size_check(depot, place):
    depot.systems(source=(source := place()), target=(target := place("pyftpdlib")))
    put(source, a=b"one\r\ntwo\n" * 100_000)
    depot.service(source={"file": "a"}, sinks={"out": {"transfer_mode": "ascii"}})
    depot.run()
    assert target.files() == {"a": b"one\ntwo\n" * 100_000}


def test_an_upload_that_pauses_is_waited_for(depot, ends, monkeypatch):
    source, target = ends
    depot.service(source={"file": "a", "settle": "1h"})
    put(source, a=b"half")
    waits, pause = [], Attempt.pause

    def wait(attempt, seconds=0):
        """The upload goes on during the first wait, and no wait takes time."""
        if seconds > 60:
            if not waits:
                put(source, a=b"half and the rest")
            waits.append(seconds)
        pause(attempt, 0 if seconds > 60 else seconds)

    monkeypatch.setattr(Attempt, "pause", wait)
    depot.run()
    assert (target.files(), len(waits)) == ({"a": b"half and the rest"}, 2)


@pytest.mark.parametrize("kind", ["pyftpdlib", "openssh"])
def test_a_killed_transfer_goes_on_where_it_was(depot, place, kind):
    depot.systems(source=(source := place(kind)), target=(target := place(kind)))
    put(source, big=(data := random.Random(1).randbytes(6_000_000)))
    depot.service(source={"file": "big", "delete": True})
    depot.rig.arm(Point.JOB_COPYING, "kill 8")
    depot.rig.cli("batch", "run", "load", "--id", "one", status=-9)
    [temp] = target.names()
    assert temp.startswith(".ismstream-")
    assert depot.status("one").state == "interrupted"
    size = until(lambda: time.sleep(0.2) or (target.folder / temp).stat().st_size)
    assert 0 < size < len(data)
    with (target.folder / temp).open("r+b") as file:  # It would be overwritten by a transfer that began again.
        file.write(b"mark")
    depot.run(id_="one")
    assert hashlib.sha256(target.files()["big"]).digest() == hashlib.sha256(b"mark" + data[4:]).digest()
    assert (target.names(), source.names()) == (["big"], [])


@pytest.mark.parametrize("point", [Point.JOB_PLACED, Point.FILE_APPENDED, Point.JOB_PUBLISHED, Point.JOB_DELETED])
def test_an_append_happens_once_wherever_it_is_killed(depot, ends, point):
    source, target = ends
    put(source, a=b"1", b=b"2")
    put(target, all=b"0")
    depot.service(source={"file": "*", "delete": True}, sinks={"out": {"file": "all", "if_exists": "append"}})
    depot.rig.arm(point)
    depot.rig.cli("batch", "run", "load", "--id", "one", status=-9)
    depot.run(id_="one")
    assert (target.files(), source.names()) == ({"all": b"012"}, [])


@pytest.mark.parametrize("point", [Point.JOB_PLACED, Point.FILE_APPENDED])
def test_an_append_that_another_job_has_overtaken_is_finished_by_its_remedy(depot, place, point):
    source, target, rig = place(), place(), depot.rig
    depot.systems(source=source, target=target)
    put(source, a=b"1", b=b"22")
    put(target, all=b"0")
    depot.service(source={"file": "a"}, sinks={"out": {"file": "all", "if_exists": "append"}})
    rig.arm(point)
    rig.cli("batch", "run", "load", "--id", "one", status=-9)
    rig.cli("batch", "cancel", "one", "--no-wait")
    rig.cli("batch", "run", "load", "--source-file", "b")
    refusal = rig.cli("batch", "retry", "one", status=1)
    assert "changed while rows were added" in refusal
    if point == Point.JOB_PLACED:
        rig.cli("batch", "retry", "one", "--accept-changes")
    else:
        [work] = target.folder.glob(".ismstream-*.tmp")
        assert work.name in refusal
        work.unlink()
        rig.cli("batch", "retry", "one")
    assert target.files() == {"all": b"0221" if point == Point.JOB_PLACED else b"0122"}


def test_a_silent_server_fails_the_job_until_it_answers(depot, place, proxy):
    source, target = place("pyftpdlib"), place()
    link = proxy(source.server)
    url = source.system["url"].replace(str(source.server.port), str(link.port))
    depot.systems(source={**source.system, "url": url, "attempts": 1, "connect_timeout": "200ms"}, target=target)
    put(source, a=BYTES)
    depot.service(source={"file": "a"})
    link.flowing.clear()
    job = depot.fails()
    assert "timed out" in job.error
    link.flowing.set()
    assert depot.retry(job).attempts == 2
    assert target.files() == {"a": BYTES}
