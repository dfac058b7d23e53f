"""What a `where` says of an old row of which only the key is known."""

import pyarrow as pa
import pytest

from ismstream.model.columns import ColumnType, make_table
from ismstream.model.expressions import Evaluator


@pytest.mark.parametrize(
    ("where", "may_be_in"),
    [
        ("n = 1", [1, 2, 3]),
        ("n is not null", [1, 2, 3]),
        ("id > 1 and N is null -- a comment", [2, 3]),
        ("n = 1 and if(id = 2, 'x', id::text)::int < 3", [1, 2]),
        ("n = 1 and id > 1 and random() < 2 and if(id = 2, error('no'), true) and id in (select 2)", [2, 3]),
        ("id > 1 or n = 1", [1, 2, 3]),
        ("not (id = 2 or n = 1)", [1, 3]),
        ("not (id = 2 and n = 1)", [1, 2, 3]),
        ("(id = 1 or id = 3) and coalesce(n, 0) = id", [1, 3]),
        ("id::text not in ('it''s', '2') and id between 0.5 and 2.5 and n = 1", [1]),
    ],
)
def test_only_what_fails_for_every_value_is_ruled_out(where, may_be_in):
    evaluator, rows = Evaluator(None), make_table([("id", ColumnType("integer", 64), pa.array([1, 2, 3]))])
    positions, _ = evaluator.run(rows, evaluator.parse("where", evaluator.may_hold(where, {"n"})), {})
    assert rows["id"].take(positions).to_pylist() == may_be_in
