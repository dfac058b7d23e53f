"""The poller against a model: what is delivered is always the start of what ends up committed, in order."""

from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.direct import Dial

WRITERS = st.integers(0, 2)
STEPS = st.lists(
    st.one_of(
        st.tuples(st.sampled_from(["insert", "insert", "insert", "commit", "commit", "rollback"]), WRITERS),
        st.tuples(st.sampled_from(["poll", "poll", "drain", "drain", "restart", "reset"]), st.just(0)),
    ),
    min_size=25,
    max_size=60,
)
SERIAL = {"postgresql": "bigserial primary key", "mysql": "bigint auto_increment primary key"}


@pytest.mark.parametrize("when", ["system_date", "end_marker"])
def test_random_commits_rollbacks_resets_and_restarts(direct, server_db, when):
    db, examples = server_db, Counter()
    cursors = [db.connect().cursor() for _ in range(3)]

    @settings(max_examples=20)
    @given(STEPS, st.integers(1, 4))
    def check(steps, fetch_count):
        examples["run"] += 1
        clock, name = Dial("2024-02-27T12:00Z"), f"e{examples['run']}"
        open_rows, committed, counter = {}, [], iter(range(10**6))

        def table():
            return f"{name}_{datetime.fromtimestamp(clock.now, UTC):%Y%m%d}"

        def insert(cursor, kind="data"):
            number = next(counter)
            cursor.execute(f"insert into {table()} (n, kind) values ({number}, '{kind}')")
            return number

        def end(writer, how):
            cursors[writer].execute(how)
            committed.extend(open_rows.pop(writer, []) if how == "commit" else [])
            open_rows.pop(writer, None)

        def seen():
            return [number for block in run.read("n") for number in block]

        def new_day():
            db.run(f"create table {table()} (seq {SERIAL[db.dialect]}, n integer, kind varchar(5))")

        new_day()
        reset = {"when": when} | ({"field": "kind", "value": "END"} if when == "end_marker" else {})
        source = {"table": f"{name}_{{yyyyMMdd}}", "reset": reset, "timezone": "UTC", "fetch_count": fetch_count}
        run = direct(db, clock=clock, source={**source, "guard": {"recheck": "0s"}})
        try:
            for step, writer in steps:
                if step == "insert":
                    if writer not in open_rows:
                        cursors[writer].execute("begin")
                    open_rows.setdefault(writer, []).append(insert(cursors[writer]))
                elif step in ("commit", "rollback"):
                    end(writer, step)
                elif step == "reset":
                    if when == "end_marker":
                        with db.connect() as connection:
                            insert(connection.cursor(), "END")
                    clock.now += 86400
                    new_day()
                else:
                    getattr(run, step)()
                # Rows are numbered in the order of day and serial, so none may pass one that is still open.
                first_open = min((rows[0] for rows in open_rows.values()), default=10**6)
                safe = sorted(number for number in committed if number < first_open)
                assert seen() == safe[: len(seen())]
                examples["held"] += step == "drain" and len(safe) < len(committed)
            for writer in list(open_rows):
                end(writer, "commit")
            assert not run.drain().held
            assert seen() == sorted(committed)
            assert [block.number for block in run.blocks] == list(range(1, len(run.blocks) + 1))
        finally:
            for writer in list(open_rows):
                end(writer, "rollback")
            run.close()

    check()
    assert examples["held"] > 5, "the examples must put the guard to work"
