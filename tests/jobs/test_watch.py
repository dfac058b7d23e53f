"""A watched directory, from a file's arrival to the archive."""

import os
import signal
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from ismstream.config.batch import BatchSource
from ismstream.jobs.due import overdue_since
from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from tests.servers import until

FEED = {"file": "in_*.csv", "watch": "100ms", "archive": "done", "reject": "failed"}


def csv(*serials):
    return "seq,region\n" + "".join(f"{serial},eu\n" for serial in serials)


def send(where, name, text):
    (where.folder / ".upload").write_text(text)
    (where.folder / ".upload").replace(where.folder / name)


def jobs(yard, count):
    """The oldest first, once so many have ended."""

    def ended():
        found = yard.desk(lambda desk: desk.newest(None, 100))[::-1]
        return time.sleep(0.05) or (len(found) >= count and not any(job.is_open for job in found) and found)

    found = until(ended, 90, f"{count} jobs")
    assert len(found) == count, [(job.id, job.error) for job in found]
    return found


@pytest.fixture
def feed(yard, place, scratch):
    def make(kind="local", source=FEED, **sections):
        inbox, target = place(kind), scratch("postgresql")
        target.run("create table copy (seq int primary key, region varchar(2), file text)")
        yard.systems(source=inbox, target=target)
        columns = {"seq": "seq", "region": "region", "file": "#SRC_FILE_NAME#"}
        yard.service(
            source={"fetch_count": 2, **source}, sinks={"out": {"table": "copy", "columns": columns}}, **sections
        )
        return inbox, target, lambda: [seq for (seq,) in target.run("select seq from copy order by 1")]

    return make


def test_a_damaged_file_is_rejected_whole_and_the_others_are_loaded(yard, feed):
    inbox, target, loaded = feed(
        "openssh", post_tasks=[{"system": "target", "sql": "insert into loads values (#DATA_COUNT#)"}]
    )
    target.run("create table loads (n int)")
    files = {
        "in_1.csv": csv(1, 2, 3),
        "in_2.csv": csv(4, 5, 6, 7, "8x"),
        "in_3*.csv": csv(9),
        "in_4.csv": csv(1, 10),  # Only the table's key refuses it.
        "in_5.csv": "seq\n11\n",
        "in_6.csv": csv(12),
    }
    for name, text in files.items():
        send(inbox, name, text)
    yard.rig.start()
    assert [job.state[0] for job in jobs(yard, 6)] == [*"sfsffs"]
    assert (loaded(), target.run("select n from loads")) == ([1, 2, 3, 9, 12], [(3,), (1,), (1,)])
    assert target.run("select file from copy where seq = 9") == [("in_3*.csv",)]
    found = {name: data.decode() for name, data in inbox.files().items()}
    assert "in_2.csv, record 5 is refused (sink out): column seq: the value '8x'" in found.pop("failed/in_2.csv.reason")
    assert "duplicate key" in found.pop("failed/in_4.csv.reason")
    assert "region" in found.pop("failed/in_5.csv.reason")
    assert found == {f"{'failed' if name[3] in '245' else 'done'}/{name}": text for name, text in files.items()}

    send(inbox, "in_1.csv", files["in_1.csv"])
    assert "is the same as the file that the job load-in_1.csv-" in jobs(yard, 7)[-1].history[2].text
    send(inbox, "in_2.csv", csv(4, 5, 6, 7, 8))
    jobs(yard, 8)
    assert (loaded(), len(target.run("select n from loads"))) == ([*range(1, 10), 12], 4)
    assert {"done/in_1.csv.7", "done/in_2.csv"} <= set(inbox.names())

    fourth, fifth = yard.rig.status("load")["failed_jobs"]
    assert f"load: the job {fourth['id']} has failed: in_4.csv, record 1" in yard.rig.cli("status")
    yard.rig.cli("batch", "cancel", fourth["id"])
    assert yard.rig.status("load")["failed_jobs"] == [fifth]
    with pytest.raises(WrongCall, match="watches its directory"):
        yard.request()


def test_a_file_that_stays_is_loaded_once_and_its_successor_too(yard, feed):
    inbox, _, loaded = feed("vsftpd", {"file": "in_*", "format": "csv", "watch": "100ms", "marker": ".done"})
    send(inbox, "in_1", csv(1))
    send(inbox, "in_2", csv(2))
    send(inbox, "in_2.done", "")
    yard.rig.deliver()
    assert loaded() == [2]
    yard.rig.start()
    send(inbox, "in_2", csv(3))
    os.utime(inbox.folder / "in_2", (later := time.time() + 5, later))  # The marker is the earlier file's.
    send(inbox, "in_1.done", "")
    assert (len(jobs(yard, 2)), loaded()) == (2, [1, 2])
    os.utime(inbox.folder / "in_2.done", (later, later))
    assert (len(jobs(yard, 3)), loaded()) == (3, [1, 2, 3])


def test_a_corrected_copy_goes_on_from_the_job_that_failed_or_is_refused(yard, feed):
    inbox, target, loaded = feed()
    target.run("insert into copy values (5)")
    send(inbox, "in_1.csv", csv(1, 2, 3, 4, 5))
    yard.rig.start()
    assert (jobs(yard, 1)[0].state, loaded(), inbox.names()) == ("failed", [1, 2, 3, 4, 5], ["in_1.csv"])
    send(inbox, "in_1_again.csv", csv(1, 2, 3, 4, 6))
    assert "begins with the rows that the job load-in_1.csv-" in jobs(yard, 2)[1].error
    send(inbox, "in_1.csv", csv(1, 2, 4, 3, 6))
    until(lambda: "records 3 to 4 are not those that were delivered" in jobs(yard, 2)[0].error)
    send(inbox, "in_1.csv", csv(1, 2, 3, 4, 6, 7))
    until(lambda: jobs(yard, 2)[0].state == "succeeded")
    assert loaded() == [1, 2, 3, 4, 5, 6, 7]
    assert inbox.names() == ["done/in_1.csv", "failed/in_1_again.csv", "failed/in_1_again.csv.reason"]


def test_kills_between_the_commit_and_the_archive(yard, feed):
    inbox, _, loaded = feed(source={**FEED, "marker": ".ok"})
    yard.rig.start()
    for number, point in enumerate([Point.JOB_DELIVERED, Point.JOB_MOVING, Point.JOB_MOVED], 1):
        yard.rig.arm(point)
        send(inbox, f"in_{number}.csv", csv(number))
        send(inbox, f"in_{number}.csv.ok", "")
        yard.rig.fired(point)
        assert jobs(yard, number)[-1].state == "succeeded"
    assert (loaded(), inbox.names()) == ([1, 2, 3], [f"done/in_{number}.csv" for number in (1, 2, 3)])


@pytest.fixture
def relay(depot, place):
    """A watched direct transfer."""

    def make(source=None, **sections):
        inbox, out = place(), place()
        depot.systems(source=inbox, target=out)
        depot.service(source={**FEED, **(source or {})}, sinks={"out": {"file": "#JOB_ID#.csv"}}, **sections)
        return inbox, lambda: sorted(data.decode() for data in out.files().values())

    return make


@pytest.mark.parametrize("has_grown", [False, True])
def test_a_file_that_is_replaced_before_it_is_archived(depot, relay, has_grown):
    inbox, received = relay()
    send(inbox, "in_1.csv", csv(1))
    depot.rig.arm(Point.JOB_MOVING, "stop")
    depot.rig.start()
    stopped = depot.rig.fired(Point.JOB_MOVING)
    send(inbox, "in_1.csv", second := csv(1, 2) if has_grown else csv(2, 3))
    os.kill(stopped, signal.SIGCONT)
    first, later = jobs(depot, 2)
    if has_grown:
        assert "and has grown since" in first.error
        assert (received(), "is unfinished" in later.error) == ([csv(1)], True)
    else:
        assert (received(), inbox.files()) == ([csv(1), second], {"done/in_1.csv": second.encode()})


def test_a_file_is_taken_once_it_has_settled_and_trouble_is_shown(depot, relay):
    inbox, received = relay({"settle": "2s", "file": "sub/in_*.csv", "due": "0 9 * * *"})
    depot.rig.start()
    assert "sub is not there" in depot.rig.reaches("retrying", "load")["error"]
    assert "no file has come, and one was due by" in depot.rig.cli("status")
    (inbox.folder / "sub").mkdir()
    (inbox.folder / "sub" / "in_a\\b.csv").touch()
    with (inbox.folder / "sub" / "in_1.csv").open("w", buffering=1) as file:
        for line in csv(*range(12)).splitlines(keepends=True):
            file.write(line)
            time.sleep(0.2)
    assert (len(jobs(depot, 1)), received()) == (1, [csv(*range(12))])
    status = depot.rig.status("load")
    assert (status["overdue_since"], "b.csv' in source is not taken" in status["error"]) == (None, True)


def test_with_a_schedule_it_looks_at_those_times(depot, relay):
    inbox, received = relay({"timezone": "UTC", "watch": True}, schedule="0 9 * * *")
    send(inbox, "in_1.csv", csv(1))
    for moment, expected in [("2024-01-31T08:00:00", []), ("2024-01-31T09:00:10", [csv(1)])]:
        depot.rig.set_clock(f"{moment}+00:00")
        depot.rig.deliver()
        assert received() == expected


@pytest.mark.parametrize(
    ("arrivals", "now", "is_overdue"),
    [
        ([], "03T10", True),
        (["02T08"], "03T08", False),
        (["02T08"], "03T10", True),
        (["02T08", "02T18"], "03T10", False),  # early for the next day
        (["01T08", "02T10"], "02T11", False),  # late
        (["01T08", "02T10"], "03T10", True),  # and therefore not the next day's
        (["01T08", "03T08"], "03T10", False),
    ],
)
def test_each_time_needs_a_file_of_its_own(arrivals, now, is_overdue):
    def at(text):
        return datetime.fromisoformat(f"2024-05-{text}:00+00:00").timestamp()

    def latest_time(_, before=float("inf")):
        return max((at(one) for one in arrivals if at(one) <= before), default=None)

    source = BatchSource(system="s", file="*", watch="1s", due="0 9 * * *", timezone="UTC")
    found = overdue_since(source, SimpleNamespace(latest_time=latest_time), "", at(now))
    assert found == (at("03T09") if is_overdue else None)


def test_check_warns_of_a_schedule_that_loads_one_file_again(depot, place):
    depot.systems(source=place(), target=place())
    sources = {
        "same": {"file": "in_*.csv"},
        "hourly": {"file": "in_{yyyyMMdd}.csv"},
        "dated": {"file": "in_#PROC_DT#_{HH}.csv"},
        "watched": {"file": "in_*.csv", "watch": True},
        "deleted": {"file": "in_*.csv", "delete": True},
    }
    for name, source in sources.items():
        depot.service(name, source=source, schedule="0 * * * *")
    warned = [line for line in depot.rig.cli("check").splitlines() if "again each time" in line]
    assert len(warned) == 2
    assert all(sources[name]["file"] in "".join(warned) for name in ("same", "hourly"))
