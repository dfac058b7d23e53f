from dataclasses import replace
from datetime import date

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ismstream.model.block import FORMAT_1, FORMAT_2, Block, NotABlock, digest, pack, unpack
from ismstream.model.changes import Changes, by_table
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.errors import Misconfigured


def table(numbers, words):
    return make_table(
        [
            ("n", ColumnType("integer"), pa.array(numbers, pa.int64())),
            ("w", ColumnType("text"), pa.array(words, pa.string())),
        ]
    )


BLOCK = Block(
    *("orders", "task", 7, 1, 2, date(2024, 1, 31), "t", "n", 1, 10**30, 2, "digest", 1.5, 2.5, False),
    body=pack([table([1, 2], ["a", None])]),
)


def test_format_1_does_not_change():
    assert FORMAT_1.hex() == "c301d1556988e8b1e43c"
    assert digest(table([1, None, 3], ["a", "", None])) == "fe115079596b27589ac5b36144f8cc3f"


def test_a_block_survives_its_encoding():
    decoded = Block.decode(BLOCK.encode())
    assert decoded == BLOCK
    assert unpack(decoded.body)[0].to_pydict() == {"n": [1, 2], "w": ["a", None]}
    assert dict(BLOCK.headers())["block"] == b"7"


def test_format_2_keeps_the_order_of_changes_to_several_tables():
    runs = [
        Changes("a", table([1, 2], ["x", "y"])),
        Changes("b", table([9], ["z"]), "delete"),
        Changes("a", table([1], ["u"]), "update"),
    ]
    tables = by_table(runs, after=10)
    message = replace(BLOCK, body=pack(tables.values()), tables=tuple(tables)).encode()
    assert message.startswith(FORMAT_2) and BLOCK.encode().startswith(FORMAT_1)
    assert Block.decode(message).rows().select(["#serial", "#table", "#operation", "n"]).to_pydict() == {
        "#serial": [11, 12, 13, 14],
        "#table": ["a", "a", "b", "a"],
        "#operation": ["insert", "insert", "delete", "update"],
        "n": [1, 2, 9, 1],
    }


def test_parts_fit_the_limit_and_join_again():
    parts = BLOCK.split(4096 + 100)
    assert len(parts) > 2 and all(len(part.encode()) <= 4096 + 100 for part in parts)
    assert Block.join([Block.decode(part.encode()) for part in parts]) == BLOCK


def test_a_message_that_is_not_a_block_differs_from_one_in_a_later_format():
    five, two_to_the_34 = b"\x0a", b"\x80\x80\x80\x80\x80\x01"  # as Avro writes them
    too_many_parts = replace(BLOCK, body=b"", parts=5).encode().replace(b"\x02" + five, b"\x02" + two_to_the_34)
    for message in (None, b"", b"hello", BLOCK.encode()[:40], too_many_parts):
        with pytest.raises(NotABlock):
            Block.decode(message)
    with pytest.raises(Misconfigured, match="Upgrade"):
        Block.decode(b"\xc3\x01" + bytes(30))


ROWS = st.lists(st.tuples(st.none() | st.integers(0, 2), st.none() | st.text("ab", max_size=2)), min_size=1, max_size=4)


@given(ROWS, ROWS)
def test_the_digest_tells_rows_apart_and_ignores_where_they_lie_in_memory(first, second):
    both = table(*zip(*first, *second, strict=True))
    assert digest(both[len(first) :]) == digest(table(*zip(*second, strict=True)))
    assert (digest(both[: len(first)]) == digest(both[len(first) :])) == (first == second)
