"""What every kind of source must do. Each case holds the values 1 to 25 in the column `seq`, ten to a block."""

import json
from contextlib import closing
from datetime import date
from types import SimpleNamespace

import pyarrow as pa
import pytest

from ismstream.config.kinds import SOURCES
from ismstream.databases.pool import Databases
from ismstream.jobs.file_transfer import FileTransfer
from ismstream.jobs.known_names import KnownNames
from ismstream.jobs.rows import FileRows, QueryRows
from ismstream.jobs.sample import period_now
from ismstream.jobs.source import JobInput, JobSource, Part
from ismstream.model.errors import Diverged, Misconfigured, Superseded
from ismstream.plugins import Changes
from ismstream.producers.loop import ProducerLoop
from ismstream.producers.recorder import Recorder
from ismstream.producers.source import LeaseHolder, SourceContext
from ismstream.state.jobs import Request
from ismstream.state.records import Position
from ismstream.state.store import State
from ismstream.state.tables import tasks
from tests.conftest import DIALECTS
from tests.log.follower import drop_slots
from tests.rig import write_yaml
from tests.servers import until

VALUES = list(range(1, 26))


class Case:
    def __init__(self, rig, source, **sections):
        rig.systems(target="sqlite:///unused.db")
        sinks = {"copy": {"system": "target", "table": "copy"}}
        write_yaml(
            rig.folder / "topics/orders.yaml", {"source": {**source, "fetch_count": 10}, "sinks": sinks, **sections}
        )
        self.project, self.databases, self.opened = rig.project, Databases(), []
        self.state = State(self.project.settings)
        self.state.database.migrate()
        self.state.tasks.start("orders", {"copy": "copy"})
        self.state.tasks.lease("test", [self.state.tasks.get("orders").id])

    def recorder(self):
        """A new source, as after a crash."""
        holder = LeaseHolder(self.state, self.state.tasks.get("orders"), "test")
        self.opened.append(self.source(SourceContext(self.project, "orders", self.databases, holder)))
        return Recorder(self.opened[-1], holder)

    def source(self, context):
        return SOURCES.load(context.service.source.follow)(context)

    def close(self):
        for resource in (*self.opened, self.databases, self.state.database):
            resource.close()


class JobCase(Case):
    def source(self, context):
        source, period = JobSource(context), period_now(self.project, "orders", Request())
        if context.service.source.reads_files:
            self.opened.append(transfer := FileTransfer(self.project.settings, self.project.folder))
            parts = [
                Part(file.name, lambda file=file: FileRows(self.project, period, transfer, KnownNames(), file).tables())
                for file in transfer.find("source", "*.csv")[0]
            ]
        else:
            parts = [Part("orders", lambda: QueryRows(self.project, "orders", period.parameters).tables())]
        source.input = JobInput(1, date(2024, 1, 31), parts)
        return source


class LogCase(Case):
    def __init__(self, rig, origin):
        self.origin = origin
        origin.run("create table orders (seq int primary key)")
        rig.systems(source=origin)
        super().__init__(rig, {"system": "source", "follow": "log", "initial_load": False})
        recorder = self.recorder()
        until(lambda: recorder.poll().entry)
        origin.run(*(f"insert into orders values ({value})" for value in VALUES))

    def recorder(self):
        for source in self.opened:
            source.close()
        until(
            lambda: (
                self.origin.dialect == "mysql" or not self.origin.run("select 1 from pg_replication_slots where active")
            )
        )
        return super().recorder()

    def close(self):
        super().close()
        drop_slots(self.origin)


@pytest.fixture(params=[*DIALECTS, "log", "MySQL's log", "timestamp", "job's table", "job's files", "example"])
def case(request, local_rig, scratch, place):
    rig, table = local_rig, {"system": "source", "table": "orders"}
    if request.param == "example":
        changes = ({"table": "orders", "op": "insert", "row": {"seq": value}} for value in VALUES)
        (rig.folder / "log").write_text("".join(json.dumps(change) + "\n" for change in changes))
        made = Case(rig, {"follow": "jsonl", "options": {"file": "log", "orders": "seq int64"}})
    elif request.param.endswith("log"):
        made = LogCase(rig, scratch("postgresql" if request.param == "log" else "mysql"))
    elif request.param == "timestamp":
        rig.systems(source=(origin := scratch().make_orders(25)))
        origin.run("alter table orders add at timestamp default '2024-01-31 01:02:03'")
        made = Case(rig, {**table, "follow": "timestamp", "timestamp": "at"})
    elif request.param == "job's files":
        rig.systems(source=(folder := place()))
        for name, values in (("a.csv", VALUES[:20]), ("b.csv", VALUES[20:])):
            (folder.folder / name).write_text("".join(f"{value}\n" for value in ["seq", *values]))
        made = JobCase(rig, {"system": "source", "file": "*.csv", "settle": "0s"}, kind="batch")
    elif request.param == "job's table":
        rig.systems(source=scratch().make_orders(25))
        made = JobCase(rig, table, kind="batch")
    else:
        rig.systems(source=scratch(request.param).make_orders(25))
        made = Case(rig, {**table, "serial": "seq"})
    with closing(made):
        yield made


def columns(rows):
    return rows.by_table.get("orders", rows.table())


def values(rows):
    return [int(value) for value in columns(rows)["seq"].to_pylist()]


def next_block(recorder):
    while (poll := recorder.poll()).again and not poll.entry:
        pass
    return poll


def test_all_rows_come_once_and_in_order(case):
    recorder = case.recorder()
    assert [values(next_block(recorder).row_set) for _ in range(3)] == [VALUES[:10], VALUES[10:20], VALUES[20:]]
    assert next_block(recorder).entry is None


def test_a_new_source_goes_on_from_the_stored_position(case):
    assert [value for _ in range(3) for value in values(next_block(case.recorder()).row_set)] == VALUES
    assert next_block(case.recorder()).entry is None


def test_a_fetch_that_was_not_stored_comes_again(case):
    recorder = case.recorder()
    next_block(recorder)
    lost = recorder.source.fetch(recorder.position)
    assert values(lost.block.rows) == values(recorder.source.fetch(recorder.position).block.rows) == VALUES[10:20]


def test_no_row_is_passed_over_when_the_state_database_is_replaced_by_one_with_as_many_blocks(case):
    recorder = case.recorder()
    next_block(recorder)
    earlier = recorder.position
    next_block(recorder)
    with case.state.database.writing() as connection:  # In that one, the last block has ended sooner.
        connection.execute(tasks.update().values(position=earlier.to_json()))
    with pytest.raises(Superseded):
        next_block(recorder)
    assert case.state.tasks.get("orders").last_block == recorder.last_block
    assert values(next_block(case.recorder()).row_set) == VALUES[10:20]


def test_a_source_may_forget_only_what_the_state_database_has_stored(case, monkeypatch):
    recorder, released = case.recorder(), []
    monkeypatch.setattr(type(recorder.source), "release_all", lambda _, position: released.append(position))
    earlier = next_block(recorder) and recorder.position
    next_block(recorder)
    task = case.state.tasks.get("orders")
    worker = SimpleNamespace(service=case.project.services["orders"])
    loop = ProducerLoop(worker, LeaseHolder(case.state, task, "test"), recorder, SimpleNamespace(acknowledged=10**6))
    monkeypatch.setattr(loop, "applied", lambda _: task.last_block)
    for stored, expected in ((earlier, []), (recorder.position, [recorder.position])):
        with case.state.database.writing() as connection:
            connection.execute(tasks.update().values(position=stored.to_json()))
        loop.release(task)
        assert released == expected


def test_a_position_is_json(case):
    recorder = case.recorder()
    next_block(recorder)
    assert Position.from_json(json.loads(json.dumps(recorder.position.to_json()))) == recorder.position


def test_its_tables_have_the_columns_of_its_rows(case):
    names = columns(next_block(case.recorder()).row_set).column_names
    tables = case.recorder().source.tables()
    assert all(table.columns.num_rows == 0 and "seq" in table.columns.column_names for table in tables)
    assert set(tables[0].columns.column_names) <= set(names)


def test_a_block_is_read_again_exactly_or_refused(case):
    recorder = case.recorder()
    entry = [next_block(recorder).entry for _ in range(3)][1]
    if isinstance(case, JobCase) or case.project.services["orders"].source.follow == "timestamp":
        with pytest.raises((Diverged, Superseded)):
            case.recorder().reread(entry)
    else:
        again, rows = case.recorder().reread(entry)
        assert (again, values(rows)) == (entry, VALUES[10:20])


def test_what_is_left_is_right_or_unknown(case):
    recorder = case.recorder()
    next_block(recorder)
    left = recorder.source.remaining(recorder.position)
    assert left is None or left.rows == 15


def test_a_release_may_be_repeated_and_keeps_later_rows(case):
    recorder = case.recorder()
    entry = next_block(recorder).entry
    for _ in range(2):
        recorder.source.release(entry)
    assert values(next_block(case.recorder()).row_set) == VALUES[10:20]


ROWS = pa.table({"seq": [1, 2]})


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (([Changes("orders", ROWS)], None), "the offset before them"),
        (([Changes("orders", pa.table({"sqe": [1]}))], 1), "the column sqe, and `schemas` has seq"),
        (([Changes("orders", pa.table({"seq": ["1"]}))], 1), r"orders\.seq as string, and `schemas` has int64"),
        (([Changes("order", ROWS)], 1), "rows of order, and `schemas` has orders"),
        (([Changes("orders", ROWS, "upsert")], 1), "the operation upsert"),
        (([Changes("orders", [{"seq": 1}])], 1), "a list where Changes"),
        ([Changes("orders", ROWS)], "not a list of Changes with an offset"),
        (([], {1}), "an offset that cannot be stored"),
    ],
)
@pytest.mark.parametrize("case", ["example"], indirect=True)
def test_a_mistake_in_another_packages_source_stops_the_service(case, answer, cause):
    recorder = case.recorder()
    recorder.source.read = lambda _: answer
    with pytest.raises(Misconfigured, match=rf"JsonlSource\.read gave .*{cause}"):
        recorder.poll()
    assert recorder.last_block == 0
