"""`omit` and `mask`: no plain value gets past the producer, from any kind of source."""

import hmac
import sqlite3
import zlib
from contextlib import closing, suppress
from decimal import Decimal

import pytest

from ismstream.model.block import Block, unpack
from ismstream.model.errors import Misconfigured, WrongCall
from tests.log.follower import Follower, drop_slots
from tests.rig import write_yaml

PRIVATE = {"omit": "ssn", "mask": {"email": "hash", "card": {"keep_last": 4}, "pin": None}, "mask_key": "the-mask-key"}
COLUMNS = "seq int, email varchar(80) primary key, ssn text, card text, pin text, qty int, at timestamptz"
LENIENT = {"rollback": "failed_rows", "max_failed_share": "100%"}


def hashed(text):
    return hmac.digest(b"the-mask-key", text.encode(), "sha256").hex()


def person(n):
    own = {"email": f"SECRET{n}@example.org", "ssn": f"SECRET-{n}", "card": f"SECRET123{n}", "pin": "SECRET"}
    return {"seq": n, **own, "qty": 70_000 if n == 2 else n}


def add(source, *numbers):
    for n in numbers:
        source.run(f"insert into people values ({', '.join(map(repr, person(n).values()))}, now())")


def everything(rig, kafka):
    """All that the project has stored in Kafka and in its state database, unpacked."""
    for topic in (name for name in kafka.topics.all_names() if name.startswith(rig.prefix)):
        for message in kafka.messages(topic):
            yield repr(message.headers()).encode() + message.value()
            yield repr([table.to_pylist() for table in unpack(Block.decode(message.value()).body)]).encode()
    with closing(sqlite3.connect(rig.folder / ".ismstream/state.db")) as state:
        for (table,) in state.execute("select name from sqlite_master where type = 'table'").fetchall():
            for value in (value for row in state.execute(f"select * from {table}") for value in row):
                yield str(value).encode()
                if isinstance(value, str) and "after" in value:
                    yield from (
                        b"SECRET" for start in ("U0VDUkVU", "NFQ1JFV", "TRUNSRV") if start in value
                    )  # in Base64
                for unpacked in (zlib.decompress, lambda data: repr(unpack(data)[0].to_pylist()).encode()):
                    with suppress(Exception):
                        yield unpacked(value)
    yield from (file.read_bytes() for file in rig.folder.glob(".ismstream/**/*") if file.is_file())


def test_no_topic_state_or_log_has_a_private_value_from_any_source(rig, kafka, scratch, tmp_path):
    source, target, topic = scratch("postgresql"), scratch("postgresql"), kafka.new_topic()
    source.run(f"create table people ({COLUMNS})")
    add(source, 1, 2, 3)
    kafka.send(topic, *map(person, (1, 2, 3)), b'{"ssn": "SECRET", oops')
    (inbox := tmp_path / "inbox").mkdir()
    lines = [",".join(map(str, row)) for row in [person(0), *(person(n).values() for n in (1, 2, 3))]]
    (inbox / "in.csv").write_text("\n".join(lines))
    (inbox / "damaged.csv").write_text(f'{lines[0]}\n1,"SECRET')
    rig.systems(source=source, target=target, inbox=f"file://{inbox}")
    table, few = {"system": "source", "table": "people", "fetch_count": 1}, {"fetch_count": 1}
    sources = {
        "serial": table | {"serial": "seq"},
        "timed": table | {"follow": "timestamp", "timestamp": "at"},
        "log": {"system": "source", "follow": "log", "omit": "people.ssn", **few},
        "topic": {"topic": topic},
        "query": table,
        "file": {"system": "inbox", "file": "in.csv", "settle": "0s"},
    }
    for name, own in sources.items():
        target.run(f"create table t_{name} ({COLUMNS.replace('qty int', 'qty smallint')})")
        service = {
            "source": PRIVATE | own,
            "sinks": {"copy": {"system": "target", "table": f"t_{name}"}},
            "commit": LENIENT,
        }
        write_yaml(
            rig.folder / f"topics/{name}.yaml", service | {"kind": "batch" if name in ("query", "file") else "deferred"}
        )
    try:
        said = [
            rig.cli("check"),
            *(rig.cli("preview", name, status=1) for name in ("log", "topic")),
            rig.deliver(),
            rig.cli("verify", "serial"),
        ]
        source.run("update people set ssn = 'SECRET-new', card = 'SECRET1231', at = now() where seq = 1")
        said += [rig.deliver(), rig.cli("batch", "run", "query"), rig.cli("batch", "run", "file")]
        said.append(rig.cli("batch", "run", "file", "--source-file", "damaged.csv", status=1))
        said += [rig.cli("dead-letters", "list", name, "--json") for name in ("log", "topic")]
        said.append(rig.cli("verify", "log", status=1))
        assert "--repair" in rig.cli("dead-letters", "replay", "log", status=2)
    finally:
        drop_slots(source)
    expected = [(n, hashed(person(n)["email"]), None, f"******123{n}", None) for n in (1, 3)]
    for name in sources:
        assert target.run(f"select seq, email, ssn, card, pin from t_{name} order by 1") == expected, name
    stored = list(everything(rig, kafka))
    assert any(b"******1232" in one for one in stored) and "(hidden)" in "".join(said)
    assert not [one for one in (*stored, *map(str.encode, said)) if b"SECRET" in one or b"the-mask-key" in one]


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_masks_keep_types_and_joins_and_verify_sees_a_plain_value(direct, scratch, dialect):
    source, target = scratch(dialect), scratch(dialect)
    source.run(
        "create table orders (seq int primary key, a int, b text, c decimal(5, 2), d int, e text, f date, g text)"
    )
    source.run(
        "insert into orders values (1, 42, '42', 42, 7, 'abcd', '2024-01-31', 'x'), "
        "(2, null, '', 1.5, null, null, null, 'y')"
    )
    masks = dict.fromkeys("abc", "hash") | {
        "d": {"constant": ""},
        "e": {"keep_last": 4},
        "f": {"constant": "2000-01-01"},
    }
    sink = {"create": True, "columns": {"e": "upper(e)", "n": "seq + 1"}, "other_columns": True, "omit": "G"}
    service = direct(source, target, source={"mask": masks, "mask_key": "the-mask-key"}, sinks={"copy": sink})
    service.copy()
    assert [tuple(map(str, row)) for row in target.run("select * from copy order by seq")] == [
        ("1", *[hashed("42")] * 3, "0", "****", "2000-01-01", "2"),
        ("2", "None", hashed(""), hashed("1.5"), "None", "None", "None", "3"),
    ]
    assert not service.verify().has_failed
    target.run("update copy set b = '42' where seq = 1")
    assert service.verify().changed == 1


def test_an_omitted_column_needs_no_right_to_read_it(direct, scratch):
    source, target = scratch("postgresql").make_orders(2), scratch()
    source.run(f"create role {source.name} login", f"grant select (seq, amount) on orders to {source.name}")
    service = direct(
        source.url_at(source.server.port, source.name),
        target,
        source={"omit": ["region", "qty"]},
        sinks={"copy": {"create": True}},
    )
    service.copy()
    assert [(seq, Decimal(str(amount))) for seq, amount in target.run("select * from copy")] == source.run(
        "select seq, amount from orders"
    )
    source.run("alter table orders add later int default 5", f"grant select (later) on orders to {source.name}")
    source.add_orders(1)
    service.drain()
    assert service.blocks[-1].rows()["later"].to_pylist() == [5]


def test_a_misspelt_or_renamed_private_column_stops_the_service(direct, rig, scratch):
    source, target = scratch("postgresql").make_orders(1), scratch()
    with pytest.raises(Misconfigured, match=r"source\.omit names regoin"):
        direct(source, target, source={"omit": "regoin"}).drain()
    with pytest.raises(Misconfigured, match="there is no column regoin"):
        direct(source, target, sinks={"copy": {"omit": "regoin"}}).copy()
    source.run("create table t (id int primary key, ssn text)", "create table u (id int primary key, ssn text)")
    rig.systems(source=source, target=target)
    rig.log_service(source={"tables": ["t", "u"], "omit": "ssn"})
    with closing(Follower(rig, source, target)) as service:
        service.copy()
        source.run("alter table t rename ssn to tax_id", "insert into t values (1, 'SECRET')")
        with pytest.raises(Misconfigured, match=r"t\.ssn has been renamed to tax_id"):
            service.drain()
        rig.log_service(source={"tables": ["t", "u"], "omit": ["ssn", "tax_id"]})
        service.restart()
        service.copy()
        rig.log_service(source={"tables": ["t", "u"], "omit": "t.id"})
        service.restart()
        source.run("insert into t values (2, 'SECRET')")
        with pytest.raises(Misconfigured, match="id is in the key of t"):
            service.drain()
    drop_slots(source)
    assert target.run("select * from t") == [(1,)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"omit": "SEQ"}, "seq gives the position"),
        ({"mask": {"a": "hash"}}, "hash needs a secret"),
        ({"mask": {"a": "stars"}}, "write hash, null"),
        ({"mask": {"id": None}}, "Mask it by hash"),
    ],
)
def test_a_wrong_setting_is_refused(local_rig, source, cause):
    local_rig.systems(source="sqlite:///s.db", target="sqlite:///t.db")
    local_rig.service(source=source, sinks={"copy": {"key": "id"}})
    with pytest.raises(WrongCall, match=cause):
        _ = local_rig.project
