"""`follow: timestamp`, driven step by step."""

import random
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import psycopg
import pymysql
import pytest
import yaml

from ismstream.model.errors import BadRow, Diverged, Misconfigured, Superseded, WrongCall
from ismstream.model.faults import Point
from ismstream.operations.dead_letters import DeadLetters
from ismstream.state.dead_letter_rows import row_of
from tests.direct import Dial, Direct
from tests.log.follower import contents
from tests.rig import Rig, write_yaml

TYPES = {"postgresql": "timestamptz({})", "mysql": "timestamp({}) null", "sqlite": "timestamp"}
NOW = {"postgresql": "now()", "mysql": "now(6)", "sqlite": "strftime('%Y-%m-%d %H:%M:%f')"}
EVERYWHERE = ["postgresql", "pgbouncer", "mysql", "mysql8", "sqlite", "plain"]
BOTH = ("insert", "delete")
EXACT = ["postgresql", "mysql", "mysql8"]


class Polled(Direct):
    def changes(self):
        rows = (row for block in self.blocks for table in block.by_table().values() for row in table.to_pylist())
        return [row for row in rows if row["#operation"] != "schema"]

    def ids(self):
        return [row["id"] for row in self.changes()]

    def notes(self):
        return "\n".join(f"{level}: {text}" for _, notes in self.source.check(None) for level, text in notes)


@pytest.fixture
def follow(tmp_path, scratch):
    made = []

    def make(origin, target=None, clock=time.time, **service):
        rig = Rig(tmp_path / f"follow{len(made)}")
        rig.systems(source=origin, target=(target := target or scratch()))
        rig.timestamp_service(**service)
        made.append(Polled(rig, clock))
        made[-1].target = target
        return made[-1]

    yield make
    for one in made:
        one.close()


def with_table(origin, precision=6):
    origin.run(f"create table t (id int primary key, n int, at {TYPES[origin.dialect].format(precision)})")
    origin.now = NOW[origin.dialect]
    return origin


def values(database):
    return sorted(database.run("select id, n from t"))


@pytest.mark.parametrize("dialect", EVERYWHERE)
def test_five_thousand_rows_of_one_time_come_once_across_kills(scratch, follow, dialect):
    origin = with_table(scratch(dialect))
    origin.insert("t", [(id_, 0) for id_ in range(5000)], "id, n")
    origin.run(f"update t set at = {origin.now}")
    service = follow(origin, source={"fetch_count": 1000})
    for _ in range(3):
        service.poll()
        service.source.fetch(service.recorder.position)  # Its block is never recorded.
        service.restart()
    service.copy()
    service.copy()
    assert service.ids() == list(range(5000)) and values(service.target) == values(origin)
    origin.run(f"update t set n = 1, at = {origin.now} where id < 1500")
    service.restart()
    service.copy()
    assert len(service.ids()) == 6500 and values(service.target) == values(origin)


@pytest.mark.parametrize("dialect", EXACT)
@pytest.mark.parametrize("prepares", [False, True])
def test_a_transaction_is_waited_for_beyond_the_window(scratch, follow, dialect, prepares):
    origin = with_table(scratch(dialect))
    service = follow(origin, source={"window": "0s"})
    assert "ok: late commits: exact" in service.notes() and "deletions it sees none" in service.notes()
    xid, is_mysql = f"'{origin.name}'", origin.dialect == "mysql"
    with closing(origin.connect()) as connection:
        late = connection.cursor()
        late.execute(f"xa start {xid}" if prepares and is_mysql else "begin")
        late.execute(f"insert into t values (0, 0, {origin.now})")
        for id_ in range(1, 5):
            if prepares and id_ == 2:
                for statement in (f"xa end {xid}", f"xa prepare {xid}") if is_mysql else [f"prepare transaction {xid}"]:
                    late.execute(statement)
            time.sleep(1.2)
            origin.run(f"insert into t values ({id_}, 0, {origin.now})")
            service.restart()
            service.drain()
        assert service.ids() == [1, 2, 3, 4]
        late.execute((f"xa commit {xid}" if is_mysql else f"commit prepared {xid}") if prepares else "commit")
    time.sleep(0.15)
    service.drain()
    service.drain()
    assert service.ids() == [1, 2, 3, 4, 0]


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_a_user_who_sees_no_transactions_reads_the_window_again(scratch, follow, dialect):
    origin = with_table(scratch(dialect))
    user = origin.name if dialect == "postgresql" else f"{origin.name}@localhost"
    origin.run(f"create user {user}", f"grant select on t to {user}")
    origin.url = origin.url_at(origin.server.port, origin.name)
    service = follow(origin)
    assert "timed, because its user lacks" in service.notes() and "more than 120 s" in service.notes()
    origin.run(f"insert into t values (1, 0, {origin.now})")
    service.drain()
    origin.run(f"insert into t values (2, 0, {origin.now} - interval '100' second)")
    service.drain()
    service.drain()
    assert service.ids() == [1, 2]


@pytest.mark.parametrize("dialect", EVERYWHERE)
def test_a_row_that_changes_within_its_time_comes_with_its_last_values(scratch, follow, dialect):
    origin = with_table(scratch(dialect), 0)
    origin.run(f"insert into t values (1, 1, {origin.now}), (2, 1, {origin.now})")
    service = follow(origin, source={"window": "1h"})
    for n in (2, 1, 1):
        service.copy()
        origin.run(f"update t set n = {n} where id = 1")
    service.copy()
    assert [(row["id"], row["n"]) for row in service.changes()] == [(1, 1), (2, 1), (1, 2), (1, 1)]


@pytest.mark.parametrize("pauses", [False, True])
def test_no_row_is_missed_or_repeated_when_the_clocks_go_back(scratch, follow, pauses):
    origin, dial = with_table(scratch()), Dial("2024-10-27T00:00+00:00")
    service = follow(origin, clock=dial, source={"timezone": "Europe/Berlin"})
    for id_, (utc, wall) in enumerate([("00:10", "02:10"), ("00:50", "02:50"), ("01:05", "02:05"), ("02:30", "03:30")]):
        dial.set(f"2024-10-27T{utc}+00:00")
        origin.run(f"insert into t values ({id_}, 0, '2024-10-27 {wall}:00')")
        if not (pauses and id_ == 2):
            service.drain()
    assert service.ids() == [0, 1, 2, 3]


@pytest.mark.parametrize("hours", [-9, 5])
def test_a_column_in_another_zone_than_the_servers_loses_nothing(scratch, follow, hours):
    (origin := scratch("postgresql")).run("create table t (id int primary key, at timestamp)")
    service = follow(origin)
    for id_ in range(3):
        origin.run(f"insert into t values ({id_}, localtimestamp + interval '{hours} h')")
        service.drain()
    assert service.ids() == [0, 1, 2] and "source.timezone" in service.notes()


@pytest.mark.parametrize(
    ("dialect", "none"), [("postgresql", "null"), ("postgresql", "'infinity'"), ("mysql", "0"), ("sqlite", "'soon'")]
)
def test_a_row_without_a_time_is_reported_while_the_others_go_on(scratch, follow, dialect, none):
    origin = with_table(scratch(dialect))
    origin.run(f"insert into t values (1, 0, {none}), (2, 0, {origin.now})")
    service = follow(origin)
    assert "the row of t with id 1 has no time in at" in str(service.drain().refusal)
    assert service.ids() == [2] and "error: the row of t" in service.notes()
    origin.run(f"update t set at = {origin.now} where id = 1")
    assert service.drain().refusal is None and service.ids() == [2, 1]


def test_a_new_column_repeats_no_row(scratch, follow):
    (origin := with_table(scratch("postgresql"))).run("insert into t values (1, 0, now()), (2, 0, now())")
    (service := follow(origin)).drain()
    for change in ("alter table t add a int default 7", "alter table t add b int", "update t set n = 1 where id = 2"):
        origin.run(change)
        service.drain()
    assert service.ids() == [1, 2, 2]


def test_a_new_column_repeats_no_row_after_a_long_time_without_a_poll(scratch, follow):
    (origin := with_table(scratch("postgresql"))).run("insert into t values (1, 0, now())")
    (service := follow(origin, source={"window": "1s"})).drain()
    origin.run("alter table t add a int default 7")
    service.drain()
    time.sleep(5.5)  # The next poll reads the row again, and is the last that does.
    origin.run("insert into t values (2, 0, now())")
    service.drain()
    assert service.ids() == [1, 2]


def test_hashes_are_pruned_only_for_the_stored_position_and_their_loss_stops_the_service(scratch, follow):
    (origin := with_table(scratch())).run(f"insert into t values (1, 0, {NOW['sqlite']})")
    (service := follow(origin)).drain()
    position = service.recorder.position
    end = position.offset["seen"][1]
    with pytest.raises(Superseded):  # It is of a state database that has been replaced.
        service.source.fetch(replace(position, offset=position.offset | {"seen": [end, end]}))
    service.restart()
    service.drain()
    assert service.ids() == [1]
    service.state.history.prune(service.task.id, end)
    service.restart()
    with pytest.raises(Diverged, match="lacks the hashes"):
        service.drain()


def test_a_second_column_stands_in_for_null_and_a_future_row_hides_none(scratch, follow):
    (origin := with_table(scratch("postgresql"))).run("alter table t add made timestamptz default now()")
    origin.run("insert into t (id, at, made) values (1, null, '2020-01-01'), (2, '2999-01-01', now())")
    (service := follow(origin)).drain()
    service.rig.timestamp_service(source={"timestamp": ["at", "made"]})
    service.restart()
    service.drain()
    origin.run("insert into t (id) values (3)")
    assert service.drain().refusal is None and service.ids() == [2, 1, 2, 3]


def test_sqlite_may_spell_its_times_in_any_way(scratch, follow):
    origin = with_table(scratch())
    origin.run(
        "insert into t values (3, 0, '2024-01-31T03:00:00Z'), (2, 0, '2024-01-31 11:00+09:00'), (1, 0, 1706662800)"
    )
    (service := follow(origin, source={"fetch_count": 1})).drain()
    assert service.ids() == [1, 2, 3]


@pytest.mark.parametrize("target", ["postgresql", "mysql", "sqlite", "plain"])
def test_soft_deletions_and_rows_that_leave_a_filter_are_deleted(scratch, follow, target):
    origin = with_table(scratch("mysql"))
    origin.run("insert into t values (1, 1, now(6)), (2, 2, now(6)), (3, 3, now(6)), (4, -1, now(6))")
    sink = {
        "create": True,
        "table": "copy",
        "where": "n < 10",
        "columns": {"code": "'k' || id", "n": "n"},
        "key": "code",
    }
    service = follow(
        origin, scratch(target), source={"deleted": "n < 0"}, sinks={"copy": sink | {"operation": "upsert"}}
    )
    service.copy()
    origin.run("update t set n = case id when 1 then -1 when 2 then 20 else 5 end, at = now(6)")
    service.copy()
    assert contents(service.target, "copy") == Counter(frozenset({("code", f"k{id_}"), ("n", "5.0")}) for id_ in (3, 4))
    assert not service.verify().differs


def test_a_query_is_followed_by_its_key(scratch, follow):
    origin = with_table(scratch("postgresql"))
    origin.run("create table u (id int, label text)", "insert into u values (1, 'a'), (1, 'b')")
    origin.run("insert into t values (1, 0, now())")
    query = {"query": "select t.id, label, at from t join u on u.id = t.id order by 1"}
    (service := follow(origin, source=query | {"key": ["id", "label"], "fetch_count": 1})).copy()
    assert service.target.column("select label from orders") == ["a", "b"]
    with pytest.raises(BadRow, match="have no key or share one"):
        follow(origin, source=query | {"key": "id"}).drain()


def test_the_targets_triggers_act_and_a_handler_maps(scratch, follow):
    origin, target = with_table(scratch()), scratch("postgresql")
    target.run("create table p (n int primary key)", "create table t (id int primary key, n int references p)")
    origin.run(f"insert into t values (1, 7, {origin.now})")
    sinks = {"copy": {"handler": "untimed:without_time"}}
    service = follow(origin, target, sinks=sinks, commit={"rollback": "failed_rows", "max_failed_share": "100%"})
    (service.rig.folder / "untimed.py").write_text("def without_time(rows):\n    return rows.drop_columns('at')\n")
    service.copy()
    origin.run(f"update t set n = 8, at = {origin.now}")
    target.run("insert into p values (7), (8)")
    service.copy()
    assert len(service.letters()) == 1
    service.rig.cli("dead-letters", "replay", "orders")
    service.copy()
    assert (values(target), service.letters()) == ([(1, 8)], [])


@pytest.mark.parametrize(("start", "ids"), [("latest", [3]), ("2024-01-31T10:00+09:00", [2, 3])])
def test_it_can_begin_after_a_time(scratch, follow, start, ids):
    origin = with_table(scratch("postgresql"))
    origin.run("insert into t values (1, 0, '2024-01-31 01:00Z'), (2, 0, '2024-01-31 01:00:00.000001Z')")
    (service := follow(origin, source={"start_after": start})).drain()
    origin.run("insert into t values (3, 0, now())")
    service.drain()
    assert service.ids() == ids


def test_latest_still_takes_what_commits_later_with_an_earlier_time(scratch, follow):
    origin = with_table(scratch("postgresql"), 0)
    late = origin.begin("insert into t values (1, 0, now())")
    origin.run("insert into t values (2, 0, now())")
    (service := follow(origin, source={"start_after": "latest"})).drain()
    late.execute("insert into t select 3, 0, at from t where id = 2; commit")
    service.drain()
    assert service.ids() == [1, 3]


def test_odd_times_in_a_column_of_utc_hide_no_later_row(scratch, follow):
    (origin := scratch("mysql")).run("create table t (id int primary key, at datetime(6))")
    service = follow(origin, source={"fetch_count": 1})
    for id_, time_ in enumerate(("'2020-01-00'", "utc_timestamp(6)", "now()", "utc_timestamp(6)")):
        origin.run(f"insert into t values ({id_}, {time_})")
        service.drain()
    assert service.ids() == [0, 1, 2, 3]


def test_a_late_row_comes_while_the_list_of_transactions_is_out_of_date(scratch, follow, monkeypatch):
    origin = with_table(scratch("mysql"))
    (service := follow(origin, source={"window": "0s"})).drain()
    monkeypatch.setattr(service.source._database.kind, "open_transactions", lambda _: None)
    late = origin.begin("insert into t values (0, 0, now(6))")
    for id_ in (1, 2):
        time.sleep(1.2)
        origin.run(f"insert into t values ({id_}, 0, now(6))")
        service.drain()
    late.execute("commit")
    service.drain()
    assert service.ids() == [1, 2, 0]


def test_the_stored_hashes_do_not_pile_up(scratch, follow):
    origin, dial = with_table(scratch()), Dial("2024-01-31T00:00+00:00")
    origin.insert("t", [(id_, 0) for id_ in range(4000)], "id, n")
    service = follow(origin, clock=dial, source={"timezone": "UTC"})
    for hour in range(1, 13):
        dial.set(f"2024-01-31T{hour:02}:00+00:00")
        origin.run(f"update t set at = '2024-01-31 {hour:02}:00'")
        service.drain()
    service.restart()
    service.drain()
    stored = [version for version in range(1, 40) if service.state.history.get(service.task.id, version)]
    assert len(service.ids()) == 48_000 and len(stored) < 8


@pytest.mark.parametrize("dialect", EXACT)
def test_eight_writers_that_commit_out_of_order_lose_no_update(scratch, follow, dialect):
    origin, done = with_table(scratch(dialect), 0), threading.Event()
    service = follow(origin, source={"window": "0s", "fetch_count": 20})

    def write(writer):
        """Each transaction has rows of its own, so no later one could hide that it was missed."""
        chance, id_ = random.Random(writer), writer
        with closing(origin.connect()) as connection:
            cursor = connection.cursor()
            while not done.is_set():
                with suppress(psycopg.Error, pymysql.Error):
                    cursor.execute("begin")
                    cursor.execute(f"insert into t values ({(id_ := id_ + 8)}, 0, {origin.now})")
                    cursor.execute(f"update t set n = n + 1, at = {origin.now} where id = {id_ - 8}")
                    done.wait(chance.choice([0, 0.02, 0.1, 0.3, 4.5 * (writer < 4)]))
                    cursor.execute("rollback" if chance.random() < 0.1 else "commit")

    threads = [threading.Thread(target=write, args=[writer]) for writer in range(8)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(40):
            service.restart() if turn % 7 == 6 else service.poll()
            time.sleep(0.15)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    service.drain()
    service.copy()
    assert values(service.target) == values(origin)
    assert max(Counter((row["id"], row["n"]) for row in service.changes()).values()) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"serial": "id"}, "serial has no effect with follow: timestamp"),
        ({"query": "select 1"}, "a query has no primary key"),
        ({"query": "select #STARTSEQ#", "key": "id"}, "has no #STARTSEQ#"),
        ({"start_after": "31/01"}, "neither a time"),
        ({"system": "target"}, "the source's own tables"),
        ({"timestamp": "n"}, "the timestamp n is of type integer"),
        ({"timestamp": "changed"}, "has no column changed"),
        ({"table": "bare"}, "bare has no primary key"),
        ({"deleted": "gone"}, r"source\.deleted"),
    ],
)
def test_a_mistake_is_named(scratch, follow, source, cause):
    (origin := with_table(scratch("postgresql"))).run("create table bare (at timestamp)")
    with pytest.raises((WrongCall, Misconfigured), match=cause):
        follow(origin, source=source).notes()


def test_the_commands_work_through_kafka_and_kills(scratch, rig):
    origin, target = with_table(scratch("mysql")), scratch("postgresql")
    origin.run("insert into t values (1, 1, now(6)), (2, 2, now(6))")
    rig.systems(source=origin, target=target)
    sinks = {"copy": {"create": True}, "log": {"create": True, "table": "history", "operation": "insert"}}
    rig.timestamp_service(source={"interval": "100ms"}, sinks=sinks)
    assert (
        "create index" in rig.cli("check") and "insert" in rig.cli("preview", "orders") and "select" in rig.cli("ddl")
    )
    rig.deliver()
    rig.start()
    for id_, point in enumerate((Point.BEFORE_LEDGER, Point.AFTER_LEDGER), 3):
        rig.arm(point)
        origin.run(f"insert into t values ({id_}, 0, now(6))")
        rig.fired(point)
        rig.applied(id_)
    assert "t: equal; 4 rows" in rig.cli("verify", "orders", "--sink", "copy")
    assert target.column("select id from history order by _serial") == [1, 2, 3, 4]
    origin.run("delete from t where id = 1")
    assert "1 extra" in rig.cli("verify", "orders", "--sink", "copy", status=1)


def test_a_private_column_of_a_query_on_a_qualified_table_is_hidden(follow, scratch):
    origin = with_table(scratch("postgresql"))
    origin.run("insert into t values (1, 4711, now())")
    source = {"table": "public.t", "query": "select * from #TABLE_NAME#", "key": "id", "omit": ["t.n"]}
    (service := follow(origin, source=source)).drain()
    assert [("n" in row, row["id"]) for row in service.changes()] == [(False, 1)]


def test_an_error_in_deleted_quotes_no_private_value(follow, scratch):
    origin = with_table(scratch("postgresql"))
    origin.run("insert into t values (1, 4711, now())")
    with pytest.raises(BadRow, match=r"source\.deleted") as raised:
        follow(origin, source={"deleted": "n::tinyint = 1", "mask": {"n": None}}).drain()
    assert "4711" not in str(raised.value)


def test_a_replay_of_rows_that_are_gone_sends_the_delete_and_refuses_the_rest(scratch, follow):
    origin, target = with_table(scratch()), with_table(scratch())
    commit = {"rollback": "failed_rows", "max_failed_share": "100%"}
    service = follow(origin, target, source={"deleted": "n < 0"}, sinks={"copy": {"table": "t"}}, commit=commit)
    origin.run(f"insert into t values (1, 1, {origin.now})")
    service.copy()
    target.run(*(f"create trigger no_{what} before {what} on t begin select raise(abort, 'no'); end" for what in BOTH))
    origin.run(f"update t set n = -1, at = {origin.now}", f"insert into t values (2, 2, {origin.now})")
    service.copy()
    origin.run("delete from t")
    target.run(*(f"drop trigger no_{what}" for what in BOTH))
    letters = {row_of(letter)["id"][0].as_py(): letter.id for letter in service.letters()}
    assert "no longer has its row" in service.rig.cli("dead-letters", "replay", "orders", status=1)
    DeadLetters(service.project, service.state, service.task, [], [letters[1]]).replay("a test", from_source=False)
    service.copy()
    assert (values(target), [letter.id for letter in service.letters()]) == ([], [letters[2]])


def with_refused_inserts(scratch, follow):
    origin, target = with_table(scratch()), with_table(scratch())
    commit = {"rollback": "failed_rows", "max_failed_share": "100%"}
    service = follow(origin, target, sinks={"copy": {"table": "t"}}, commit=commit)
    target.run("create trigger no_insert before insert on t begin select raise(abort, 'no'); end")
    origin.run(f"insert into t values (1, 1, {origin.now}), (2, 2, {origin.now})")
    service.copy()
    target.run("drop trigger no_insert")
    return origin, target, service


def test_a_letter_whose_row_goes_during_its_replay_is_kept_and_not_called_delivered(scratch, follow):
    origin, target, service = with_refused_inserts(scratch, follow)
    letters = DeadLetters(service.project, service.state, service.task, [], [])
    [refusal] = (one.reason for one in service.letters() if row_of(one)["id"][0].as_py() == 1)
    assert letters.replay("a test", from_source=False) == 2
    origin.run("delete from t where id = 1")
    service.copy()
    assert target.column("select id from t") == [2]
    assert [(row_of(one)["id"][0].as_py(), one.fate) for one in service.letters()] == [(1, "kept")]
    assert letters.outcome_of_replay(5) == (
        "Dead letters delivered: 1; kept: 1, since the source no longer has its row, so it cannot be replayed. "
        f"It was refused for: {refusal}"
    )


def test_a_letter_from_before_a_change_of_key_is_refused_for_that_reason(scratch, follow):
    _, _, service = with_refused_inserts(scratch, follow)
    file = service.rig.folder / "topics" / "orders.yaml"
    config = yaml.safe_load(file.read_text())
    config["source"]["key"] = "n"
    write_yaml(file, config)
    assert "from before the source's key changed" in service.rig.cli("dead-letters", "replay", "orders", status=1)


def test_no_row_is_missed_when_the_clocks_go_back_from_utc(scratch, follow):
    origin, dial = with_table(scratch()), Dial("2024-10-27T00:00+00:00")
    service = follow(origin, clock=dial, source={"timezone": "Atlantic/Azores"})
    for id_, (utc, wall) in enumerate([("00:59", "00:59"), ("01:10", "00:10"), ("03:10", "02:10")]):
        dial.set(f"2024-10-27T{utc}+00:00")
        origin.run(f"insert into t values ({id_}, 0, '2024-10-27 {wall}:00')")
        service.drain()
    assert service.ids() == [0, 1, 2]


def test_a_start_in_winter_has_the_winter_s_offset(scratch, follow):
    (origin := with_table(scratch())).run("insert into t values (1, 0, '2024-01-31 02:00'), (2, 0, '2024-01-31 03:00')")
    source = {"timezone": "Europe/Berlin", "start_after": "2024-01-31T02:30:00+01:00"}
    (service := follow(origin, clock=Dial("2024-07-01T12:00+00:00"), source=source)).drain()
    assert service.ids() == [2]


def test_a_renamed_service_goes_on_with_its_query(scratch, follow):
    (origin := with_table(scratch())).run(f"insert into t values (1, 0, {origin.now})")
    (service := follow(origin, source={"query": "select * from t", "key": "id"})).copy()
    (topics := service.rig.folder / "topics").joinpath("orders.yaml").rename(topics / "sales.yaml")
    service.rig.cli("service", "rename", "orders", "sales")
    with closing(Polled(service.rig, service="sales")) as renamed:
        renamed.drain()
        assert (service.ids(), renamed.ids()) == ([1], [])


def test_a_table_that_is_spelled_anew_goes_on(scratch, follow):
    (origin := with_table(scratch())).run(f"insert into t values (1, 0, {origin.now})")
    (service := follow(origin)).drain()
    service.rig.timestamp_service(source={"table": "main.t"})
    service.restart()
    service.drain()
    assert service.ids() == [1]
