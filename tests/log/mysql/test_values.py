"""The log gives the values that a SELECT gives."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.model.table_changes import own_names, stacked
from tests.log.mysql.servers import is_mariadb

BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
LABELS = ",".join(f"'l{at}'" for at in range(300))
TEXTS = ("''", "'a '", "' é€ß'", r"'\0\\''\n'")
EVERY = {
    "year": ("0", "1901", "2155"),
    **{name: (-(2 ** (bits - 1)), -1, 0, 2 ** (bits - 1) - 1) for name, bits in BITS.items()},
    **{f"{name} unsigned": (0, 2**bits - 1) for name, bits in BITS.items()},
    "int(7) zerofill": (42,),
    "boolean": (0, 1),
    "tinyint(1)": (0, 1, -5),
    "bit(1)": (0, 1),
    "bit(11)": (5, 2047),
    "bit(64)": (1, 2**64 - 1),
    "float": (0.1, -3.4e38, 1e-38, 16777217),
    "float(7,2)": (0.1, 12345.67),
    "double": (0.1, -1.7976931348623157e308, 5e-324),
    "double(20,3)": (0.1, 1e15),
    "decimal(1,0)": (0, -9),
    "decimal(9,9)": ("-0.000000001", "0.999999999", 0),
    "decimal(12,2) unsigned": ("9999999999.99", "0.01"),
    "decimal(38,10)": (f"-{'9' * 28}.{'9' * 10}", "1000000000.0000000001"),
    "decimal(65,30)": (f"{'9' * 35}.{'9' * 30}", "-0.5", 0),
    "decimal(40,0)": (-10, 0),
    "geometry": ("point(1, 2)", "st_geomfromtext('linestring(0 0, 1 1)')"),
    "date": ("'1000-01-01'", "'9999-12-31'", "'2024-02-29'"),
    "date ": ("'0000-00-00'", "'2024-00-00'", "'2024-02-29'"),
    **{
        f"time({n})": ("'-838:59:59'", "'-00:00:00.5'", "'-01:02:03.000456'", "'838:59:58.999999'", "'00:00:00'")
        for n in range(7)
    },
    **{f"datetime({n})": ("'1000-01-01 00:00:00.1'", "'9999-12-31 23:59:58.123456'") for n in range(7)},
    **{f"datetime({n}) ": ("'0000-00-00'", "'2024-01-31 01:02:03.45'") for n in (0, 3)},
    **{f"timestamp({n}) null": ("'1971-01-01 00:00:00.1'", "'2038-01-01 01:02:03.123456'") for n in range(7)},
    **{f"timestamp({n})  null": ("0", "'2024-01-31 01:02:03.45'", "'2024-01-31'") for n in (0, 3, 6)},
    **dict.fromkeys(("char(10)", "char(255)", "varchar(10)", "varchar(300)"), (*TEXTS, "'😀'")),
    **dict.fromkeys(("tinytext", "text", "mediumtext", "longtext"), TEXTS),
    "varchar(20) charset latin1": (*TEXTS, "x'81809d'"),
    **{
        f"char(9) charset {name}": (*TEXTS, "'한ソ\uff5e'")
        for name in ("utf16", "ucs2", "utf32", "euckr", "sjis", "cp932")
    },
    **{f"text charset {name}": (*TEXTS, "'я[中'") for name in ("cp1251", "swe7", "gbk", "utf8mb3", "ascii")},
    **dict.fromkeys(("binary(4)", "varbinary(9)", "tinyblob", "longblob"), ("''", "x'00'", "x'ff0020'", "x'6100'")),
    "enum('a', 'é''s', 'b\\\\c', '😀')": (1, 2, 3, 4, "'none'"),
    "enum('é', 'ü') charset latin1": (1, 2),
    f"enum({LABELS})": (1, 300),
    "set('a', 'b', 'é')": ("''", "'a,é'", "'b'"),
    f"set({','.join(LABELS.split(',')[:64])})": (2**64 - 1, 2**63),
    "json": ("'null'", """'{"b": [1, 2.50, "é\\\\n"], "a": {}}'""", "json_object('d', 1.50, 'e', -0.001)"),
}
OF_MYSQL = {
    "json ": (
        "json_array(cast('2024-01-31' as date), cast('2024-01-31 01:02:03.4' as datetime(1)), time '-101:02:03.5')",
        "json_array(18446744073709551615, -9223372036854775808, 70000, -70000, 1e15, 1e14, 1e-15, 1e-16, -0e0)",
        "json_object('big', repeat('x', 70000), 'n', 70000, 'bytes', cast(repeat('ab', 50) as binary), 't', true)",
        "json_array(1234567890123456789.5e0, 1234567890123456.7e0, 12345678901234567890.123456789012, b'101')",
    )
}
OF_MARIADB = {
    "uuid": ("'123e4567-e89b-12d3-a456-426655440000'", "'123e4567-e89b-42d3-a456-426655440001'", "uuid()"),
    "inet6": ("'::'", "'2001:db8::'", "'::ffff:1.2.3.4'"),
    "inet4": ("'10.0.0.0'",),
    "varchar(500) compressed": ("''", "'é'", "repeat('é', 400)"),
    "blob compressed": ("''", "repeat('a', 4000)"),
    "varchar(9) collate utf8mb4_uca1400_ai_ci": TEXTS,
}


def columns_by(service, operation):
    """Each column with its type, and its values in the order of the ids."""
    rows = [block.by_table().get("t") for block in service.blocks]
    rows = [one.filter([own == operation for own in one["#operation"].to_pylist()]) for one in rows if one]
    rows = stacked([one for one in rows if one.num_rows]).sort_by("id")
    return {name: (rows.field(name).metadata, rows[name].type, rows[name].to_pylist()) for name in own_names(rows)}


def by_log_and_by_load(origin, follow, definition, write):
    origin.run("drop table if exists t", f"create table t (id int primary key, {definition}) charset utf8mb4")
    service = follow(origin)
    service.drain()
    write()
    service.drain()
    (loaded := follow(origin)).drain()
    return columns_by(service, "insert"), columns_by(loaded, "read")


@pytest.mark.parametrize("mixed", [False, True])
def test_every_type_has_its_own_extremes(origin, follow, mixed):
    """The log lists signs and collations only for some types, so a column must get its own in any order."""
    types = list((EVERY | (OF_MARIADB if is_mariadb(origin) else OF_MYSQL)).items())
    types = types[1::3] + types[::-3] + types[2::3] + types[:30] if mixed else types
    rows = [
        ", ".join([str(row), *(str(values[row]) if row < len(values) else "null" for _, values in types)])
        for row in range(7)
    ]
    definition = ", ".join(f"c{at} {type_}" for at, (type_, _) in enumerate(types))
    logged, loaded = by_log_and_by_load(
        origin, follow, definition, lambda: origin.run(f"insert into t values ({'), ('.join(rows)})")
    )
    assert len(logged) == len(types) + 1
    for (name, own), (type_, _) in zip(list(loaded.items())[1:], types, strict=True):
        assert logged[name] == own, type_


def test_generated_and_invisible_columns_come_and_those_of_indexes_do_not(origin, follow):
    index = "unique (b)" if is_mariadb(origin) else "index ((a + 1))"
    definition = f"a int, v int as (a * 2) virtual, s int as (a * 3) stored, i int default 7 invisible, b text, {index}"
    logged, loaded = by_log_and_by_load(
        origin, follow, definition, lambda: origin.run("insert into t (id, a, b) values (1, 5, 'x')")
    )
    assert logged == loaded
    assert {name: values for name, (_, _, [values]) in logged.items()} == {
        "id": 1,
        "a": 5,
        "v": 10,
        "s": 15,
        "i": 7,
        "b": "x",
    }


def test_a_large_block_has_the_values_of_a_small_one(origin, follow):
    """numpy takes other paths from 256 kB on."""
    values = {
        "decimal(12, 2)": "id / 7 - 99", "datetime(3)": "from_unixtime(id * 1234.5)", "timestamp(3) null": "c1",
        "time(2)": "sec_to_time(id / 3 - 999)", "date": "date(c1)", "bit(20)": "id", "float": "id / 3",
        "mediumint": "-id",
    }  # fmt: skip
    numbers = "(" + " union select ".join(["select 0 n", *map(str, range(1, 200))]) + ")"
    origin.run(f"create table ids as select a.n * 200 + b.n + 1 id from {numbers} a, {numbers} b")
    timed = "(select id, from_unixtime(id * 1234.5) c1 from ids) timed"
    write = f"insert into t select id, {', '.join(values.values())} from {timed}"
    definition = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(values))
    logged, loaded = by_log_and_by_load(origin, follow, definition, lambda: origin.run(write))
    assert len(logged["id"][2]) == 40_000
    assert [name for name in loaded if logged[name] != loaded[name]] == []


def test_a_value_larger_than_a_packet_is_whole(origin, follow):
    write = "insert into t values (1, concat(repeat('ab', 9000000), 'z')), (2, 'small')"
    logged, loaded = by_log_and_by_load(origin, follow, "b longblob", lambda: origin.run(write))
    assert logged["b"][2] == [b"ab" * 9_000_000 + b"z", b"small"] and logged == loaded


def _decimal(size, scale):
    bound = 10**size - 1
    return st.integers(-bound, bound).map(
        lambda n: f"{'-' * (n < 0)}{abs(n) // 10**scale}.{abs(n) % 10**scale:0{scale}}"
    )


def _time(micros):
    seconds, fraction = divmod(abs(micros), 10**6)
    return f"{'-' * (micros < 0)}{seconds // 3600}:{seconds // 60 % 60}:{seconds % 60}.{fraction:06}"


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | FLOATS | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
    max_leaves=10,
)
RANDOM = {
    "bigint": st.integers(-(2**63), 2**63 - 1),
    "mediumint unsigned": st.integers(0, 2**24 - 1),
    "double": FLOATS,
    "float": st.floats(width=32, allow_nan=False, allow_infinity=False),
    **{f"decimal({size},{scale})": _decimal(size, scale) for size, scale in ((5, 1), (18, 9), (31, 14), (64, 27))},
    **{f"time({n})": st.integers(-3 * 10**12, 3 * 10**12).map(_time) for n in (1, 4, 5)},
    "datetime(5)": st.datetimes().map(str),
    "date": st.dates().map(str),
    "char(40)": st.text(max_size=40),
    "text charset latin1": st.text(),
    "varchar(50) charset ujis": st.text(max_size=50),
    "binary(9)": st.binary(max_size=9),
    "json": DOCUMENTS.map(json.dumps),
}


def test_random_values(origin, follow):
    rows = []

    @settings(max_examples=150)
    @given(st.tuples(*(st.none() | values for values in RANDOM.values())))
    def gather(row):
        rows.append((len(rows), *row))

    gather()

    def write():
        with closing(origin.connect()) as connection:
            connection.cursor().executemany(f"insert into t values ({', '.join(['%s'] * len(rows[0]))})", rows)

    definition = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(RANDOM))
    logged, loaded = by_log_and_by_load(origin, follow, definition, write)
    assert len(logged["id"][2]) == len(rows)
    for name in loaded:
        assert logged[name] == loaded[name], name
