"""`verify` finds the same differences by digests as it would row by row, and stores only the rows near them."""

import pytest

from ismstream.model.expressions import Evaluator
from ismstream.operations.verify.comparison import Comparison
from ismstream.operations.verify.verifier import verify

SINKS = {
    "copied": {},
    "keyed": {"key": "seq", "operation": "upsert", "columns": {"seq": "seq", "qty": "qty", "region": '"region"'}},
    "mapped": {"columns": {"seq": "seq", "qty": "qty + 1", "region": "region"}},
}


@pytest.fixture
def stored(monkeypatch):
    """How many rows each call has put into the temporary files."""
    counts, add = [], Comparison._add

    def counting(self, side, rows, **about):
        counts.append(rows.num_rows)
        add(self, side, rows, **about)

    monkeypatch.setattr(Comparison, "_add", counting)
    return counts


@pytest.fixture(params=[(dialect, sink) for dialect in ("postgresql", "mysql") for sink in SINKS], ids=str)
def copied(request, direct, scratch):
    source, target = scratch("postgresql").make_orders(3000), scratch(request.param[0])
    run = direct(source, target, sinks={"copy": {"create": True, **SINKS[request.param[1]]}})
    run.copy()
    return run, target


def test_only_rows_near_a_difference_are_stored(copied, stored):
    run, target = copied
    assert (run.verify().rows, run.verify().has_failed, sum(stored)) == (3000, False, 0)
    [(low,), (high,)] = target.run("select qty from copy where seq in (100, 101) order by seq")
    assert low != high
    target.run(
        f"update copy set qty = {low + high} - qty where seq in (100, 101)",  # Each column's values stay the same.
        "delete from copy where seq in (1, 3000)",
        "update copy set seq = 9999 where seq = 1600",
        "update copy set region = null where seq = 2000",
    )
    verdict = run.verify()
    assert (verdict.rows, verdict.missing, verdict.extra, verdict.changed) == (3000, 3, 1, 3)
    assert sorted(one.serial or 0 for one in verdict.differences) == [0, 1, 100, 101, 1600, 2000, 3000]
    assert 0 < sum(stored) < 300


def test_the_servers_tell_apart_what_their_types_take_for_equal(direct, scratch):
    source, target = scratch("postgresql"), scratch("postgresql18")
    source.run("create table orders (seq serial, span interval, at timestamptz)")
    source.run("insert into orders (span, at) select '1 day', now() from generate_series(1, 50)")
    run, steps = direct(source, target, sinks={"copy": {"create": True}}), []
    run.copy()
    [verdict] = verify(run.project, "orders", ["copy"], 10, lambda doing, _: steps.append(doing))
    assert (verdict.rows, verdict.differs, steps) == (50, False, ["copy: the servers compare ranges of serials"])
    target.run("update copy set span = '24 hours' where seq = 7")
    assert [one.serial for one in run.verify().differences] == [7]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        *((text, False) for text in ("a + 1", "a - b", "year(a)", "date_trunc('day', a)", "if(a, b, error('no'))")),
        ("age(a, b)", False),
        *((text, True) for text in ("now()", "current_date", "random()", "uuid()", "age(a)", "ago(a)", "a - today()")),
    ],
)
def test_only_an_expression_whose_value_changes_is_left_out(expression, expected):
    assert Evaluator(None).is_volatile(expression) is expected
