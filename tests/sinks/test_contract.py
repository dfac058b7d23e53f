"""What every kind of target must do. With ISMSTREAM_TEST_TARGET set to a URL, that database is the target."""

import os
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from ismstream.model.errors import BadRow, Superseded, Unavailable
from ismstream.sinks.checkpoint import BlockMark, Checkpoint
from ismstream.sinks.kinds import targets_of
from tests.conftest import SERVERS

URL = os.environ.get("ISMSTREAM_TEST_TARGET")
TABLES = ["url"] if URL else [*SERVERS, "sqlite", "plain"]
KINDS = TABLES if URL else [*TABLES, "file", "topic"]
BRANCHES = (
    (TABLES if URL.startswith(("oracle", "mysql:", "mariadb:", "postgresql:")) else []) if URL else [*SERVERS, "file"]
)


class Case:
    """Three blocks of ten rows. The target refuses row 25."""

    def __init__(self, run):
        self.run = run
        run.drain()
        self.deliveries = dict(enumerate(map(run.delivery, run.blocks), 1))
        self.target = self.another()
        self.target.join("copy", Checkpoint("task"))

    def write(self, number, xid=None, epoch=0, **options):
        rendered = self.target.render(self.deliveries[number])
        self.target.begin(xid)
        self.target.claim(self.deliveries[number], epoch, **options)
        self.target.stage(rendered)

    def seen(self):
        return self.count(), self.another().checkpoints()["copy"].block


class TableCase(Case):
    def __init__(self, direct, source, url):
        self.table = f"ismstream_test_{uuid.uuid4().hex[:8]}"
        system = {"url": url, "timeout": "2s", "checkpoint_table": f"{self.table}_at"}
        run = direct(source, system, source={"fetch_count": 10}, sinks={"copy": {"table": self.table}})
        self.database = run.writers.get("target", run.project.settings.systems["target"])
        with self.database.session() as session:
            session.execute(
                f"create table {self.table} "
                "(seq integer check (seq <> 25), region varchar(9), amount decimal(12, 2), qty integer)"
            )
        super().__init__(run)

    def another(self):
        """The same target, as a second worker has it."""
        [target] = targets_of(self.run.target_context, ["copy"])
        return target

    def count(self):
        with self.database.session() as session:
            return session.value(f"select count(*) from {self.table}")

    def close(self):
        self.target.abort()
        with self.database.session() as session:
            for table in (self.table, f"{self.table}_at"):
                session.execute(f"drop table {table}")


class TopicCase(Case):
    def __init__(self, direct, source, kafka):
        self.kafka, self.topic = kafka, f"out-{uuid.uuid4().hex[:8]}"
        source.run("update orders set region = hex(randomblob(600000)) where seq = 25")
        super().__init__(direct(source, kafka=kafka, source={"fetch_count": 10}, sinks={"copy": {"topic": self.topic}}))

    def another(self):
        [target] = targets_of(self.run.target_context, ["copy"])
        return target

    def count(self):
        return len(self.kafka.records(self.topic))

    def close(self):
        self.target.close()


class FileCase(Case):
    def __init__(self, direct, source, place):
        self.place = place
        source.run("update orders set region = '한' where seq = 25")
        sink = {"file": "#JOB_ORDER#.csv", "format": {"type": "csv", "header": False, "encoding": "ascii"}}
        super().__init__(direct(source, place, source={"fetch_count": 10}, sinks={"copy": sink}))

    def another(self):
        [target] = targets_of(self.run.target_context, ["copy"])
        return target

    def count(self):
        return sum(data.count(b"\n") for name, data in self.place.files().items() if name.endswith(".csv"))

    def close(self):
        self.target.close()


@pytest.fixture
def case(request, direct, scratch, place):
    source = scratch().make_orders(30)
    if request.param == "topic":
        made = TopicCase(direct, source, request.getfixturevalue("kafka"))
    elif request.param == "file":
        made = FileCase(direct, source, place())
    else:
        made = TableCase(direct, source, URL or scratch(request.param).url)
    with closing(made):
        yield made


@pytest.fixture
def branch(case):
    case.write(1, "ismstream-test")
    case.target.prepare()
    return case


every_kind = pytest.mark.parametrize("case", KINDS, indirect=True)
unordered_kinds = pytest.mark.parametrize("case", [kind for kind in KINDS if kind != "topic"], indirect=True)
preparing_kinds = pytest.mark.parametrize("case", BRANCHES, indirect=True)


@every_kind
def test_rows_and_checkpoint_appear_together(case):
    case.write(1)
    assert case.seen() == (0, 0)
    case.target.commit()
    assert case.seen() == (10, 1)
    assert case.target.checkpoints()["copy"].serial == 10


@pytest.mark.parametrize("end", ["abort", "release"])
@every_kind
def test_a_transaction_that_is_not_committed_leaves_nothing(case, end):
    case.write(1)
    getattr(case.target, end)()
    assert case.seen() == (0, 0)
    case.write(1)
    case.target.commit()
    assert case.seen() == (10, 1)


@every_kind
def test_a_block_is_taken_once_and_only_in_its_turn(case):
    with pytest.raises(Superseded):
        case.write(2)
    case.target.abort()
    case.write(1)
    case.target.commit()
    with pytest.raises(Superseded):
        case.write(1)
    case.target.abort()
    assert case.seen() == (10, 1)


@unordered_kinds
def test_without_an_order_later_blocks_are_remembered(case):
    case.write(2, ordered=False)
    case.target.commit()
    assert case.seen() == (10, 0)
    with pytest.raises(Superseded):
        case.write(2, ordered=False)
    case.target.abort()
    case.write(1, ordered=False)
    case.target.commit()
    assert case.seen() == (20, 2)


@every_kind
def test_a_fence_shuts_out_the_earlier_epoch(case):
    assert case.another().fence(5)["copy"].epoch == 5
    assert case.another().fence(0)["copy"].epoch == 6
    with pytest.raises(Superseded):
        case.write(1, epoch=5)
    case.target.abort()
    case.write(1, epoch=6)
    case.target.commit()
    assert case.target.checkpoints()["copy"].decided_by == 6


@every_kind
def test_a_fence_cannot_pass_an_open_transaction(case):
    case.write(1)
    try:
        fenced = case.another().fence(0)
    except Unavailable:
        return
    # The server has ended the idle transaction meanwhile, and then that cannot commit.
    assert fenced["copy"].block == 0
    with pytest.raises((Unavailable, Superseded)):
        case.target.commit()
    assert case.seen() == (0, 0)


@every_kind
def test_joining_again_keeps_the_checkpoint(case):
    case.write(1)
    case.target.commit()
    case.another().join("copy", Checkpoint("task"))
    assert case.seen() == (10, 1)


@every_kind
def test_a_row_that_the_target_refuses_is_named(case):
    for number in (1, 2):
        case.write(number)
        case.target.commit()
    with pytest.raises(BadRow, match="serial 25 "):
        case.write(3)
    case.target.abort()
    assert case.seen() == (20, 2)


@every_kind
def test_a_block_that_was_given_up_moves_only_the_checkpoint(case):
    case.deliveries[1] = replace(case.deliveries[1], block=None, mark=BlockMark(None, ""))
    case.write(1)
    case.target.commit()
    assert case.seen() == (0, 1)


@pytest.mark.parametrize("commit", [True, False])
@preparing_kinds
def test_a_prepared_transaction_outlives_its_worker(branch, commit):
    branch.target.release()
    successor = branch.another()
    assert (successor.in_doubt(), branch.seen()) == (["ismstream-test"], (0, 0))
    while successor.in_doubt():
        successor.recover("ismstream-test", commit=commit)
    successor.recover("ismstream-test", commit=commit)
    assert branch.seen() == ((10, 1) if commit else (0, 0))


@pytest.mark.parametrize(("end", "seen"), [("commit", (10, 1)), ("abort", (0, 0))])
@preparing_kinds
def test_its_own_worker_settles_a_prepared_transaction(branch, end, seen):
    getattr(branch.target, end)()
    assert (branch.target.in_doubt(), branch.seen()) == ([], seen)
