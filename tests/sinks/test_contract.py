"""What every kind of target must do."""

from dataclasses import replace

import pytest

from ismstream.errors import BadRow, Superseded, Unavailable
from ismstream.sinks.plan import table_targets
from ismstream.sinks.target import Checkpoint, Mark


class Case:
    def __init__(self, direct, source, db):
        self.db = db.make_copy(columns="seq bigint check (seq <> 25), region text, amount decimal(12, 2), qty integer")
        self.run = direct(source.make_orders(30), {"url": db.url, "timeout": "2s"}, source={"fetch_count": 10})
        self.run.drain()
        self.parcels = dict(enumerate(map(self.run.parcel, self.run.blocks), 1))
        self.target = self.another()
        self.target.join("copy", Checkpoint("task"))

    def another(self):
        """The same target, as a second worker has it."""
        [target] = table_targets(self.run.project, "orders", ["copy"], self.run.writers)
        return target

    def write(self, number, xid=None, epoch=0, **options):
        rendered = self.target.render(self.parcels[number])
        self.target.begin(xid)
        self.target.claim(self.parcels[number], epoch, **options)
        self.target.stage(rendered)

    def seen(self):
        return self.db.count("copy"), self.another().checkpoints()["copy"].block


@pytest.fixture
def case(direct, scratch, db):
    made = Case(direct, scratch(), db)
    yield made
    made.target.abort()


@pytest.fixture
def branch(direct, scratch, server_db):
    made = Case(direct, scratch(), server_db)
    made.write(1, "ismstream-test")
    made.target.prepare()
    return made


def test_rows_and_checkpoint_appear_together(case):
    case.write(1)
    assert case.seen() == (0, 0)
    case.target.commit()
    assert case.seen() == (10, 1)
    assert case.target.checkpoints()["copy"].serial == 10


@pytest.mark.parametrize("end", ["abort", "release"])
def test_a_transaction_that_is_not_committed_leaves_nothing(case, end):
    case.write(1)
    getattr(case.target, end)()
    assert case.seen() == (0, 0)
    case.write(1)
    case.target.commit()
    assert case.seen() == (10, 1)


def test_a_block_is_taken_once_and_only_in_its_turn(case):
    case.write(1)
    case.target.commit()
    for number in (1, 3):
        with pytest.raises(Superseded):
            case.write(number)
        case.target.abort()
    assert case.seen() == (10, 1)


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


def test_a_fence_shuts_out_the_earlier_epoch(case):
    assert case.another().fence(5)["copy"].epoch == 5
    assert case.another().fence(0)["copy"].epoch == 6
    with pytest.raises(Superseded):
        case.write(1, epoch=5)
    case.target.abort()
    case.write(1, epoch=6)
    case.target.commit()
    assert case.target.checkpoints()["copy"].decided_by == 6


def test_a_fence_cannot_pass_an_open_transaction(case):
    case.write(1)
    try:
        fenced = case.another().fence(0)
    except Unavailable:
        return
    # The server has ended the idle transaction meanwhile, and then that cannot commit.
    assert fenced["copy"].block == 0
    with pytest.raises(Unavailable):
        case.target.commit()


def test_joining_again_keeps_the_checkpoint(case):
    case.write(1)
    case.target.commit()
    case.another().join("copy", Checkpoint("task"))
    assert case.seen() == (10, 1)


def test_a_row_that_the_target_refuses_is_named(case):
    with pytest.raises(BadRow, match="serial 25 "):
        case.write(3, ordered=False)
    case.target.abort()
    assert case.seen() == (0, 0)


def test_a_block_that_was_given_up_moves_only_the_checkpoint(case):
    case.parcels[1] = replace(case.parcels[1], block=None, mark=Mark(None, ""))
    case.write(1)
    case.target.commit()
    assert case.seen() == (0, 1)


@pytest.mark.parametrize("commit", [True, False])
def test_a_prepared_transaction_outlives_its_worker(branch, commit):
    branch.target.release()
    successor = branch.another()
    assert (successor.in_doubt(), branch.seen()) == (["ismstream-test"], (0, 0))
    while successor.in_doubt():
        successor.recover("ismstream-test", commit=commit)
    successor.recover("ismstream-test", commit=commit)
    assert branch.seen() == ((10, 1) if commit else (0, 0))


@pytest.mark.parametrize(("end", "seen"), [("commit", (10, 1)), ("abort", (0, 0))])
def test_its_own_worker_settles_a_prepared_transaction(branch, end, seen):
    getattr(branch.target, end)()
    assert (branch.target.in_doubt(), branch.seen()) == ([], seen)
