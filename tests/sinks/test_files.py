"""File sinks: names, `if_exists`, bad rows, and servers that fail."""

import stat
from contextlib import closing
from datetime import date

import pytest

from ismstream.files.stores.ftp import FtpStore
from ismstream.model.errors import BadRow, Diverged, Misconfigured, Unavailable, WrongCall
from ismstream.model.faults import Point
from ismstream.operations.check.project import check_project
from tests.direct import Dial
from tests.file_servers import Pyftpdlib
from tests.receiver import copy_until_killed, filed, rows_in
from tests.servers import until

NUMBERED = {"file": "orders_#JOB_ORDER#.csv"}
APPENDED = {"file": "orders.csv", "if_exists": "append"}


@pytest.fixture
def to_file(direct, scratch):
    def make(out, sink, rows=25, **service):
        source = scratch().make_orders(rows)
        service["source"] = {"fetch_count": 10, **service.get("source", {})}
        return source, direct(source, out, sinks={"copy": sink}, **service)

    return make


def notes(run, subject="sink copy"):
    return [f"{one.level}: {one.text}" for one in check_project(run.rig.project) if one.subject == subject]


def test_a_name_takes_parameters_and_date_patterns(to_file, place):
    name = "{yyyy}/#SERVICE_ID#_#SRC_TABLE_NAME#_#PROC_DT#_#JOB_ORDER:3#_#START_SEQ#-#END_SEQ#_#DATA_COUNT#_{HHmm}.csv"
    clock, zone = Dial("2024-01-31T16:05:00+00:00"), {"timezone": "Asia/Seoul"}
    _, run = to_file(out := place(), {"file": name, "permissions": "600"}, 12, clock=clock, source=zone)
    run.copy()
    assert out.names() == [f"2024/orders_orders_20240201_{rest}_0105.csv" for rest in ("001_1-10_10", "002_11-12_2")]
    assert stat.S_IMODE((out.folder / out.names()[0]).stat().st_mode) == 0o600


def test_job_order_starts_at_1_on_each_business_date(direct, scratch, place):
    source, out, clock = scratch(), place(), Dial("2024-01-31T12:00:00+00:00")
    source.run("create table orders (seq integer, day text)")
    source.insert("orders", [(1, "20240130"), (2, "20240130"), (1, "20240131")])
    reading = {"fetch_count": 1, "reset": "system_date", "date_column": "day", "start_date": date(2024, 1, 30)}
    sinks = {"copy": {"file": "{yyMMdd}-#JOB_ORDER#.csv"}}
    direct(source, out, clock, source={**reading, "timezone": "UTC"}, sinks=sinks).copy()
    assert out.names() == ["240130-1.csv", "240130-2.csv", "240131-1.csv"]


@pytest.mark.parametrize(
    ("answer", "cause"), [("f\"{p['END_SEQ']}.txt\"", None), ("'../x'", "name"), ("7", "returned 7")]
)
def test_a_handler_names_the_file(to_file, place, answer, cause):
    modules = {(module := f"namer{len(answer)}"): f"def name(p): return {answer}"}
    _, run = to_file(out := place(), {"file_handler": f"{module}:name", "format": "csv"}, modules=modules)
    if cause is None:
        run.copy()
    else:
        with pytest.raises(Misconfigured, match=cause):
            run.copy()
    assert out.names() == ([] if cause else ["10.txt", "20.txt", "25.txt"])


def test_an_existing_file_stops_the_block_in_every_target(direct, scratch, place):
    source, target, out = scratch().make_orders(25), scratch().make_copy(), place("pyftpdlib")
    (out.folder / "orders_2.csv").write_text("theirs")
    sinks = {"copy": {}, "file": {"system": "out", **NUMBERED}}
    run = direct(source, target, systems={"out": out}, source={"fetch_count": 10}, sinks=sinks)
    with pytest.raises(Misconfigured, match=r"orders_2\.csv exists already"):
        run.copy()
    assert (target.count("copy"), out.names()) == (10, ["orders_1.csv", "orders_2.csv"])
    (out.folder / "orders_2.csv").unlink()
    run.copy()
    assert filed(out) == target.copied() == source.orders()


def test_overwrite_keeps_the_last_block(to_file, place):
    source, run = to_file(out := place("openssh"), {"file": "orders.csv", "if_exists": "overwrite"})
    run.copy()
    assert filed(out) == source.orders()[20:]


@pytest.mark.parametrize(
    ("kind", "settings", "mode"),
    [
        ("openssh", {}, {}),
        ("pyftpdlib", {}, {"transfer_mode": "ascii"}),
        ("vsftpd", {}, {"transfer_mode": "ascii"}),
        ("vsftpd", {"cmds_denied": "SIZE,REST"}, {}),
    ],
)
def test_an_appended_file_has_one_header(to_file, place, kind, settings, mode):
    source, run = to_file(out := place(kind, **settings), APPENDED | mode)
    run.copy()
    source.add_orders(5)
    run.copy()
    assert filed(out) == source.orders()


@pytest.mark.parametrize("name", ["orders.csv", "orders.csv.gz", "orders.avro"])
def test_rows_are_not_appended_under_another_header(to_file, place, name):
    source, run = to_file(out := place(), {**APPENDED, "file": name})
    run.copy()
    before = out.files()
    source.run("alter table orders add note text")
    source.add_orders(1)
    run.restart()
    with pytest.raises(Misconfigured, match="has other columns"):
        run.copy()
    assert out.files() == before


@pytest.mark.parametrize(("theirs", "cause"), [(b"OTHER\n", "another format"), (b"H\n1", "the middle of a record")])
def test_rows_are_not_appended_to_a_file_that_they_would_not_fit(to_file, place, theirs, cause):
    layout = {"type": "fixed", "header": [{"value": "H", "length": 1}], "fields": [{"name": "seq", "length": 2}]}
    _, run = to_file(out := place("pyftpdlib"), {**APPENDED, "format": layout})
    (out.folder / "orders.csv").write_bytes(theirs)
    with pytest.raises(Misconfigured, match=cause):
        run.copy()
    assert out.files() == {"orders.csv": theirs}


def test_a_server_that_cuts_a_file_in_an_append_stops_the_service(to_file, place, monkeypatch):
    monkeypatch.setattr(FtpStore, "write_at", lambda store, path, _, data: store.write(path, [data]))
    _, run = to_file(place("pyftpdlib"), APPENDED)
    with pytest.raises(Unavailable, match="only a part"):
        run.copy()
    with pytest.raises(Diverged, match="taken away or changed"):
        run.copy()


def test_in_ascii_mode_a_line_break_in_a_value_is_a_bad_row(to_file, place):
    source, run = to_file(place("pyftpdlib"), {**NUMBERED, "transfer_mode": "ascii"})
    source.run("update orders set region = 'a' || char(10) where seq = 2")
    with pytest.raises(BadRow, match=r"serial 2 .* ascii mode would change"):
        run.copy()


def test_a_decided_file_that_cannot_get_its_name_is_delivered_by_hand(to_file, place):
    source, run = to_file(out := place(), {**NUMBERED, "if_exists": "overwrite"}, 5)
    (out.folder / "orders_1.csv").mkdir()
    with pytest.raises(Misconfigured, match=r"deliver \S+\.tmp as \S+/orders_1\.csv by hand"):
        run.copy()
    (out.folder / out.names()[0]).rename(out.folder / "1.csv")
    run.copy()
    assert filed(out) == source.orders()


@pytest.mark.parametrize(
    ("sink", "cause"),
    [
        ({"file": "a.csv"}, "the sink copy of first writes this file too"),
        ({"file": "#SRC_TABLE_NAME#.csv"}, "writes this file too"),
        ({"file": "#SERVICE_ID#.csv", "if_exists": "append", "permissions": "440"}, "takes no more rows"),
        (
            {
                "file": "#SERVICE_ID#",
                "format": {"type": "fixed", "fields": [{"name": "seq", "length": 6, "fill": "0"}]},
            },
            "a 0 after a number",
        ),
    ],
)
def test_a_file_sink_that_would_lose_or_change_rows_is_refused(local_rig, sink, cause):
    local_rig.systems(source="sqlite:///a.db", target="file:out", alias="file:out/")
    local_rig.service("first", sinks={"copy": sink})
    local_rig.service("second", sinks={"copy": {**sink, "system": "alias"}})
    with pytest.raises(WrongCall, match=rf"second.yaml:\d+: .*{cause}"):
        local_rig.project  # noqa: B018


def test_a_row_that_either_target_refuses_is_in_neither(direct, scratch, place):
    source, out = scratch().make_orders(5), place()
    source.run("update orders set region = 'too long' where seq = 2")
    target = scratch("postgresql").make_copy(columns="seq int check (seq <> 4), region text, amount numeric, qty int")
    fields, trailer = [{"name": "seq", "length": 1}, {"name": "region", "length": 2}], [{"sum": "seq", "length": 3}]
    layout = {"type": "fixed", "fields": fields, "trailer": trailer}
    sinks = {"copy": {}, "file": {"system": "out", "file": "#DATA_COUNT#.dat", "format": layout}}
    run = direct(source, target, systems={"out": out}, sinks=sinks)
    with pytest.raises(BadRow, match=r"serial 2 cannot be written to a file in out .* column region"):
        run.copy()
    assert (out.names(), target.count("copy")) == ([], 0)
    run.rig.service(sinks=sinks, commit={"rollback": "failed_rows"})
    run.restart()
    run.copy()
    assert out.files() == {"3.dat": b"1eu\n3  \n5us\n9  \n"}
    assert (target.column("select seq from copy"), [one.serial for one in run.letters()]) == ([1, 3, 5], [2, 4])


def test_a_block_without_rows_for_the_sink_makes_no_file(to_file, place):
    _, run = to_file(out := place(), {**NUMBERED, "where": "seq > 20"})
    run.copy()
    assert out.names() == ["orders_3.csv"]


def test_a_renamed_sink_goes_on_where_it_was(to_file, place):
    source, run = to_file(out := place(), APPENDED)
    run.copy()
    source.add_orders(3)
    run.rig.service(sinks={"other": APPENDED})
    run.restart()
    run.copy()
    assert filed(out) == source.orders()


def test_temporary_files_can_be_kept_out_of_the_receivers_directory(to_file, place):
    source, run = to_file(out := place("vsftpd").using(temp_directory="work"), {"file": "in/#JOB_ORDER#.csv"})
    run.drain()
    coordinator, _ = run.open()
    with closing(coordinator):
        [target] = coordinator.targets
        target.preload(target.render(run.delivery(run.blocks[0])))
        assert [name.partition("/")[0] for name in out.names()] == ["work"]
    run.copy()
    assert filed(out) == source.orders()


@pytest.mark.parametrize("sink", [NUMBERED, APPENDED], ids=["in the upload", "in the append"])
@pytest.mark.parametrize("kind", ["local", "pyftpdlib", "vsftpd", "openssh"])
def test_a_full_disk_is_waited_out(to_file, place, small_disk, kind, sink):
    # A block has about 50 KB.
    source, run = to_file(out := small_disk(place(kind)), sink, 9000, source={"fetch_count": 3000})
    (out.folder / "ballast").write_bytes(bytes(2**20 - (25_000 if sink is NUMBERED else 125_000)))
    for _ in range(2):
        with pytest.raises(Unavailable):
            run.copy()
    (out.folder / "ballast").unlink()
    assert out.names() == [] if sink is NUMBERED else 3001 < out.files()["orders.csv"].count(b"\n") < 6001
    run.copy()
    assert filed(out) == source.orders()


def test_a_server_that_dies_in_mid_upload(to_file, monkeypatch):
    with Pyftpdlib() as first, Pyftpdlib() as second:
        out, spare, write = first.place(), second.place(), FtpStore.write

        def halves(data):
            yield data[:20_000]
            until(lambda: any(out.files().values()))
            first.crash()
            yield data[20_000:]

        source, run = to_file(out.using(fallback=[spare.system["url"]]), NUMBERED, 3000, source={"fetch_count": 3000})
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(FtpStore, "write", lambda store, path, chunks: write(store, path, halves(chunks[0])))
            run.copy()
        run.copy()
        assert filed(spare) == source.orders()
        assert [name[:10] for name in out.names()] == [".ismstream"]
        first.start()
        source.add_orders(1)
        run.copy()
        assert filed(spare) + filed(out) == source.orders()


def test_a_server_that_cannot_rename_needs_consent(to_file, place):
    source, run = to_file(out := place("vsftpd", cmds_denied="RNFR,RNTO,DELE"), NUMBERED)
    assert "half of one, or get one twice" in notes(run)[0]
    with pytest.raises(Misconfigured, match="rename: false"):
        run.copy()
    run.rig.systems(target=out.using(rename=False))
    run.restart()
    run.copy()
    assert notes(run)[0].startswith("warning: with rename: false a receiver can see half a file")
    assert filed(out) == source.orders()


@pytest.mark.parametrize(
    ("without", "note"), [(("REST", "APPE"), "error: target cannot append"), (("REST",), "warning: ftp://127")]
)
def test_check_says_what_a_server_cannot_promise_for_an_append(to_file, place, without, note):
    _, run = to_file(out := place("pyftpdlib", without=without), APPENDED)
    assert notes(run)[0].startswith(note)
    assert out.names() == []


@pytest.mark.parametrize(
    ("name", "reset", "warning"),
    [
        ("a.csv", "none", "is the same for every block, which would overwrite"),
        ("#PROC_DT#.csv", "none", "fetched close together"),
        ("#JOB_ORDER#.csv", "max_serial", "comes again after a reset"),
        ("#PROC_DT#_#END_SEQ#.csv", "max_serial", "comes again after a reset"),
        ("{yyyyMMddHHmm}_#JOB_ORDER#.csv", "max_serial", "comes again after a reset"),
        ("{dd}_#JOB_ORDER#.csv", "max_serial", "comes again after a reset"),
        ("#START_SEQ#.csv", "none", "when dead letters are replayed"),
        ("{yyyy}/{MMdd}_{HHmm}_#JOB_ORDER#.csv", "max_serial", None),
        ("#JOB_ORDER#.csv", "none", None),
        ("{yyyyMMdd}_#JOB_ORDER#.csv", "max_serial", None),
    ],
)
def test_check_warns_of_a_name_that_repeats(to_file, place, name, reset, warning):
    sink = {"file": name, "if_exists": "overwrite"}
    _, run = to_file(place(), sink, source={"reset": reset}, commit={"rollback": "failed_rows"})
    assert warning in notes(run)[0] if warning else notes(run)[0].startswith("ok")


STORE = """
from ismstream.files.stores.local import LocalStore

class Stamped(LocalStore):
    def write(self, path, chunks):
        stamp = self.system.options["stamp"].get_secret_value().encode()
        super().write(path, [chunk.replace(b"eu", stamp) for chunk in chunks])
"""


@pytest.mark.parametrize("way", ["handler", "entry_point"])
def test_a_store_of_the_users(to_file, place, tmp_path, monkeypatch, way):
    out, module = place(), f"store_by_{way}"
    out.using(url=f"stamped://{out.folder}", options={"stamp": "EU"})
    if way == "handler":
        out.using(handler=f"{module}:Stamped")
    else:
        (about := tmp_path / "site" / "stamped-1.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text("Name: stamped\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[ismstream.stores]\nstamped = {module}:Stamped\n")
        monkeypatch.syspath_prepend(about.parent)
    to_file(out, NUMBERED, 1, modules={module: STORE})[1].copy()
    assert rows_in(out.files()["orders_1.csv"]) == [(1, "EU", 0.25, 0)]


def test_a_prepared_file_that_is_deleted_halts_the_service(direct, scratch, place):
    source, target, out = scratch().make_orders(5), scratch().make_copy(), place()
    run = direct(source, target, systems={"out": out}, sinks={"copy": {}, "file": {"system": "out", **NUMBERED}})
    run.open()[0].close()
    run.state.tasks.end_catch_up(run.task)
    assert copy_until_killed(run, Point.DECIDED)
    (out.folder / out.names()[0]).unlink()
    with pytest.raises(Diverged, match="the targets disagree"):
        run.copy()
