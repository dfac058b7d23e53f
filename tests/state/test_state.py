import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from ismstream.config.project import Settings
from ismstream.model.errors import Misconfigured, Superseded, Unavailable
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.state import tables
from ismstream.state.ledger import BlockNotes
from ismstream.state.records import Entry, Position, Progress
from ismstream.state.store import State

DAY = date(2024, 1, 31)


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, scratch):
    return scratch(request.param)


@pytest.fixture
def state(store):
    with State(Settings(state=store.url)) as opened:
        opened.database.migrate()
        opened.tasks.start("orders", {"copy": "a"})
        yield opened


def append(state, count, **fields):
    task = state.tasks.get("orders")
    state.tasks.lease("me", [task.id])
    for n in range(task.last_block + 1, task.last_block + count + 1):
        entry = Entry(n, 0, 1, DAY, None, n - 1, n, n, n, 1, "d", float(n), **fields)
        state.ledger.append(task.id, "me", entry, state.tasks.get("orders").position, Position(1, DAY, n), BlockNotes())
    return task.id


def test_the_migrations_make_the_tables_that_the_code_uses(state):
    with state.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.VERSION


def test_a_recovery_shows_its_cause_and_lifts_no_failure_that_came_meanwhile(state):
    first = state.tasks.get("orders")
    assert state.control.restart_workers(first, ["sink a", "sink b"], "gone back")
    second = state.tasks.get("orders")
    assert second.revision == first.revision + 1
    assert [(one.failed, one.message) for one in second.problems.values()] == [(False, "gone back")] * 2
    for origin in second.problems:
        state.tasks.clear_problem(second.id, origin)
    assert not state.control.restart_workers(first, ["sink a"], "gone back")
    state.tasks.report_problem(second, "sink a", Misconfigured("they disagree"), failed=True)
    assert not state.control.restart_workers(second, ["sink a"], "gone back")
    assert state.tasks.get("orders").has_failed("sink a")


def test_a_later_format_is_refused(state, store):
    store.run("update ismstream_version set version_num = '999'")
    with pytest.raises(Misconfigured, match="Upgrade"):
        state.database.migrate()


def test_projects_with_different_prefixes_share_a_database(state, store):
    with State(Settings(state=store.url, prefix="other")) as other:
        assert other.tasks.all() == {}
        other.tasks.start("orders", {"copy": "a"})
        assert other.tasks.get("orders").id != state.tasks.get("orders").id


def test_a_lease_has_one_holder_until_it_runs_out(state, store):
    ids = [state.tasks.get("orders").id]
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(len, pool.map(lambda owner: state.tasks.lease(owner, ids), "abcd"))) == 1
    store.run("update ismstream_tasks set lease_until = lease_until - 11")
    assert state.tasks.lease("e", ids) == set(ids)


def test_a_request_that_a_later_generation_covers_starts_no_other(state):
    task = append(state, 9)
    asked = [state.ledger.request_resend(task, *request) for request in ((5, 0), (6, 0), (4, 0), (7, 2), (10, 3))]
    assert asked == [True, False, True, True, False]
    assert (state.tasks.get("orders").resend.generation, state.tasks.get("orders").resend.next) == (3, 4)


def test_gaps_are_stored_whole(state):
    gaps = [(-5, -1), (3, 3), (10**30, None)]
    assert state.ledger.get(append(state, 1, gaps=gaps), 1).gaps == gaps


def test_pruning_keeps_what_is_recent_unapplied_or_watched(state):
    append(state, 1, gaps=[(0, 0)], recheck_at=1.0)
    task = append(state, 8)

    def kept():
        return [n for n in range(1, 10) if state.ledger.get(task, n)]

    state.ledger.prune(task, applied=8, before=4.0)
    assert kept() == [1, 4, 5, 6, 7, 8, 9]
    state.ledger.prune(task, applied=8, before=99.0)
    assert kept() == [1, 8, 9]


def test_only_an_operator_lifts_a_failure_and_an_old_worker_cannot_renew_it(state):
    task = state.tasks.get("orders")
    state.tasks.report_problem(task, "source", Misconfigured("wrong"), failed=True)
    state.tasks.report_problem(task, "source", Unavailable("down"), failed=False)
    state.tasks.clear_problem(task.id, "source")
    assert state.tasks.get("orders").problems["source"].message == "wrong"
    state.control.resume(task)
    state.tasks.report_problem(task, "source", Misconfigured("wrong"), failed=True)
    assert state.tasks.get("orders").problems == {}


def test_a_new_sinks_start_is_fixed_when_it_is_first_configured(state):
    task = state.tasks.get("orders").id
    state.tasks.report_progress(task, {"copy": Progress(5, 50)})
    state.tasks.start("orders", {"copy": "a", "new": "b"})
    state.tasks.report_progress(task, {"copy": Progress(9, 90)})
    state.tasks.start("orders", {"copy": "a", "new": "b"})
    assert state.tasks.get("orders").applied(["copy", "new"]) == [9, 5]


def migrate_to(state, version):
    with state.database.writing() as connection:
        alembic = Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", "ismstream.state:migrations")
        command.upgrade(alembic, version)


def add_task(store):
    counts = "last_block, published, generation, revision, late_rows, end_markers, lease_until"
    store.run(
        f"insert into ismstream_tasks (id, project, service, catch_up, replay_wanted, {counts}) "
        "values ('t', 'ismstream', 'orders', false, false, 7, 7, 0, 0, 0, 0, 0)"
    )


def test_the_first_format_opens_whole(store):
    with State(Settings(state=store.url)) as opened:
        migrate_to(opened, "1")
        add_task(store)
        task = opened.existing_tasks()["orders"]
    assert (task.last_block, task.mode, task.due.jobs) == (7, "running", False)


def test_a_released_position_keeps_all_that_the_source_needs(store):
    position = {"period": 2, "date": "2024-01-31", "serial": 70, "ended": True, "rewinding": True}
    stored = json.dumps(position | {"witnesses": [[70, "abc"]]})
    with State(Settings(state=store.url)) as opened:
        migrate_to(opened, "1")
        add_task(store)
        migrate_to(opened, "3")
        store.run(f"""update ismstream_tasks set position = '{stored}', move = '{{"first": {stored}}}'""")
        task = opened.existing_tasks()["orders"]
    expected = SerialPosition(2, date(2024, 1, 31), 70, ended=True, rewinding=True, last_rows=((70, "abc"),))
    assert (
        SerialPosition.of(task.position) == SerialPosition.of(Position.from_json(task.pause.move["first"])) == expected
    )


def test_a_late_note_does_not_take_a_resend_back(state):
    task = append(state, 3)
    state.ledger.request_resend(task, 1, 0)
    for number, following in ((1, 2), (2, 3), (1, 3), (3, None), (2, None)):
        state.ledger.resent(task, "me", 1, number, 3)
        assert state.tasks.get("orders").resend.next == following


def test_a_running_worker_can_neither_write_nor_go_on_once_another_host_has_migrated(state, store):
    task = append(state, 1)
    store.run(f"update {tables.VERSION_TABLE} set version_num = '99'")
    with pytest.raises(Superseded):
        state.ledger.mark_published(task, "me", 1)
    with pytest.raises(Misconfigured, match="Upgrade ismstream on this host"):
        state.tasks.summary()


def test_a_position_that_the_first_release_writes_after_the_migration_is_read(state, store):
    old = {"period": 2, "date": "2024-01-31", "serial": 7, "ended": True, "rewinding": False, "witnesses": []}
    store.run(f"update ismstream_tasks set position = '{json.dumps(old)}'")
    position = SerialPosition.of(state.tasks.get("orders").position)
    assert (position.period, position.date, position.serial, position.ended) == (2, DAY, 7, True)


def test_a_worker_with_an_earlier_configuration_leaves_a_new_sink_its_progress(state):
    task = state.tasks.get("orders")
    state.control.resume(task)
    state.tasks.start("orders", {"copy": "a", "new": "b"}, task.revision + 1)
    with pytest.raises(Superseded):
        state.tasks.start("orders", {"copy": "a"}, task.revision)
    assert state.tasks.get("orders").sinks.keys() == {"copy", "new"}
