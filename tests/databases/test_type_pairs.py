"""Values of every type go into every other type, and each arrives exactly or is refused.

Each database prints what it holds, and PostgreSQL compares the two texts in types that are wide enough for both.
"""

import json
import random
import sqlite3
from contextlib import closing, suppress
from decimal import Decimal
from itertools import product

import psycopg
import pyarrow as pa
import pymysql
import pytest

from ismstream.config.project import System
from ismstream.databases.pool import Database
from ismstream.databases.values.fit import fit
from ismstream.databases.writer import Destination
from ismstream.model.bisect_rows import failing_rows
from ismstream.model.errors import BadRow

SERVERS = ("postgresql", "mysql", "mysql8", "sqlite")
# For each sort of value, its types in PostgreSQL, in MySQL and in SQLite.
TYPES = {
    "truth": ("boolean", "tinyint(1)", "boolean"),
    "number": (
        "smallint;bigint;numeric;numeric(6,2);numeric(30,10);numeric(4,-2)",
        "tinyint;int unsigned;bigint;bigint unsigned;decimal(6,2);decimal(65,30);year",
        "integer;decimal(6,2);decimal text",
    ),
    "float": ("real;float8", "float;double;double(7,3)", "real"),
    "money": ("money", None, None),
    "bits": ("bit(4);varbit", "bit(1);bit(4);bit(64)", None),
    "text": (
        "text;varchar(4);char(4);name",
        "text;varchar(4);char(4);text character set latin1;enum('a','1','é');set('a','1')",
        "text;",
    ),
    "bytes": ("bytea", "blob;binary(4);varbinary(16)", "blob"),
    "moment": (
        "date;timestamp;timestamp(0);timestamptz;timestamptz(3)",
        "date;datetime;datetime(6);timestamp(3) null",
        "date;timestamp;timestamptz",
    ),
    "span": ("time;time(0);interval;interval(1);interval day", "time;time(6)", "time"),
    "zoned time": ("timetz;timetz(0)", None, None),
    "uuid": ("uuid", None, "uuid text"),
    "json": ("json;jsonb", "json", "json text"),
    "address": ("inet", None, None),
    "range": ("numrange", None, None),
    "numbers": ("integer[];numeric(6,2)[];numeric(10,4)[];real[];float8[]", None, None),
    "texts": ("text[];varchar(3)[]", None, None),
    "moments": ("date[];timestamp(0)[];timestamptz[]", None, None),
    "spans": ("time(0)[];interval[]", None, None),
}
WIDE = {
    **dict.fromkeys(("truth", "number", "float", "money"), "numeric"),
    **{"moment": "timestamptz", "span": "interval", "zoned time": "timetz", "uuid": "uuid", "json": "jsonb"},
    **{"address": "inet", "range": "numrange", "numbers": "numeric[]", "moments": "timestamptz[]"},
    **{"texts": "text[]", "spans": "interval[]"},
}
JUDGE = """
create function same(given text[], stored text[], types text[]) returns boolean language plpgsql as $$
declare type text; a text; b text; found boolean;
begin
    if given && stored then return true; end if;
    foreach type in array types loop foreach a in array given loop foreach b in array stored loop
        begin
            execute format('select $1::%1$s = $2::%1$s', type) into found using a, b;
            if found then return true; end if;
        exception when data_exception then null;
        end;
    end loop; end loop; end loop;
    return false;
end $$
"""


def literal(sort, draw):
    def digits(most):
        return "".join(draw.choices("0123456789", k=draw.randint(1, most)))

    def clock():
        return f"{draw.randrange(24):02}:{draw.randrange(60):02}:00" + draw.choice(["", ".5", ".125", f".{digits(6)}"])

    def listed(element):
        return "{" + ",".join(json.dumps(literal(element, draw), ensure_ascii=False) for _ in range(2)) + ",NULL}"

    number = draw.choice(["", "-"]) + digits(draw.choice([1, 2, 4, 19])) + draw.choice(["", "", "00", f".{digits(5)}"])
    day = f"{draw.choice([1969, 2024, 2037, 9999])}-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}"
    choices = {
        "truth": ["0", "1"],
        "number": [number, number, "1", "2024"],
        "float": [number, "0.1", "0.5", "16777217", "1e30", repr(draw.random())],
        "money": [number],
        "bits": ["1", "0101", "1011"],
        "text": ["a", "1", "é", "😀", "a ", "", "007", "A", "a,1", 'x"\\y', "true", "x" * 70],
        "bytes": ["abcd", "1", "\0é"],
        "moment": [day, f"{day} {clock()}", f"{day} {clock()}"],
        "span": [clock(), clock(), "100:00:00", "-01:00:00", "3 days", "1 mon 00:00:00.25"],
        "zoned time": [f"{clock()}+05:30"],
        "uuid": [f"{draw.getrandbits(32):08x}-0000-4000-8000-00000000000a"],
        "json": [f"[{Decimal(number)}, 2]", str(Decimal(number)), '{"b": [1.50], "a": "é"}', '["a", null]', "true"],
        "address": ["10.0.0.1/8", "::1"],
        "range": [f"[{number},)"],
    }
    return draw.choice(choices[sort]) if sort in choices else listed(sort.removesuffix("s"))


def types_of(db):
    at = ("postgresql", "mysql", "sqlite").index(db.dialect)
    return [(sort, type_) for sort, types in TYPES.items() if types[at] for type_ in types[at].split(";")]


def in_utc(db):
    connection = db.connect()
    if zone := {"postgresql": "set timezone = 'UTC'", "mysql": "set time_zone = '+00:00'"}.get(db.dialect):
        connection.cursor().execute(zone)
    return connection


def fill(db, cursor, table, sort, draw):
    """Whatever the database makes of a literal is the source's value."""
    mark = "?" if db.dialect == "sqlite" else "%s"
    number, count = 0, 24 if sort == "text" else 6
    while number < count:
        text = literal(draw.choice(list(TYPES)) if sort == "text" and number % 3 else sort, draw)
        value = text.encode() if sort == "bytes" else int(text, 2) if (sort, db.dialect) == ("bits", "mysql") else text
        with suppress(psycopg.DataError, pymysql.Error, sqlite3.Error):
            cursor.execute(f"insert into {table} values ({number}, {mark})", [value])
            number += 1


def printed(db, cursor, table, sort, type_):
    """Each value's spellings, by its id."""
    views = ["v"]
    if db.dialect == "postgresql":
        views = ["v::text", "format('%s', v)"] + ["to_json(v)::text"] * type_.endswith("[]")
        views = {"money": [*views, "v::numeric::text"], "float": ["v::float8"], "bytes": ["v"]}.get(sort, views)
    elif db.dialect == "mysql":
        bits = ["concat(v + 0)", f"lpad(bin(v), {type_[4:-1]}, '0')"]
        views = {"float": ["v + 0e0"], "bytes": ["v"], "bits": bits}.get(sort, ["convert(v using utf8mb4)"])
    cursor.execute(f"select id, {', '.join(views)} from {table}")
    is_short = type_ in ("real", "float") and db.dialect != "sqlite"
    return {id_: [text for value in values for text in spelled(value, sort, is_short)] for id_, *values in cursor}


def spelled(value, sort, is_short):
    if isinstance(value, float):  # It is both the number that it holds and the one that it prints.
        return [str(Decimal(value)), str(pa.array([value], pa.float32() if is_short else None).cast(pa.string())[0])]
    if isinstance(value, bytes):
        return [value.decode(errors="backslashreplace").replace("\0", "\\0"), value.hex()]
    text = str(value).replace("\0", "\\0")
    if sort == "truth":
        return {"true": [text, "1"], "1": [text, "true"], "false": [text, "0"], "0": [text, "false"]}.get(text, [text])
    with suppress(ValueError):
        if isinstance(items := json.loads(text, parse_float=str, parse_int=str), list):
            return [text, "{" + json.dumps(items, ensure_ascii=False)[1:-1] + "}"]
    return [text, text.removesuffix(".000")] if text.startswith("0000-00-00") else [text]  # No wide type has it.


@pytest.mark.parametrize(("origin", "into"), list(product(SERVERS, SERVERS)))
def test_a_value_of_any_type_arrives_exactly_or_is_refused(scratch, origin, into):
    source, target, judge = scratch(origin), scratch(into), scratch("postgresql")
    draw, given, stored, refused = random.Random(f"{origin} {into}"), [], [], 0
    reader, writer = (
        Database("source", System(url=source.url)),
        Database("target", System(url=target.url), writing=True),
    )
    with closing(in_utc(source)) as connection, closing(reader), reader.session() as session:
        for at, (sort, type_) in enumerate(types_of(source)):
            (cursor := connection.cursor()).execute(f"create table s{at} (id integer, v {type_})")
            fill(source, cursor, f"s{at}", sort, draw)
            rows, _ = session.read(session.describe_table(session.table(f"s{at}")), "", limit=None, budget=2**20)
            assert rows.num_rows, type_
            given.append((sort, type_, rows, printed(source, cursor, f"s{at}", sort, type_)))

    with closing(in_utc(target)) as connection, closing(writer), writer.session() as session:
        for at, (wanted, into_type) in enumerate(types_of(target)):
            (cursor := connection.cursor()).execute(f"create table t{at} (id integer, v {into_type})")
            table = session.table(f"t{at}")
            for sort, type_, rows, spellings in given:
                taken = write(writer, session, table, rows)
                found = printed(target, cursor, f"t{at}", wanted, into_type) if taken else {}
                assert len(found) == taken
                if (origin, type_) == (into, into_type) and sort not in ("text", "moment", "json"):
                    assert taken == rows.num_rows, type_
                wide = [WIDE[one] for one in (sort, wanted) if one in WIDE]
                wide += ["numeric"] * (wanted == "bits" != sort and target.dialect == "mysql")  # It is a number too.
                stored += [(type_, into_type, spellings[id_], found[id_], wide) for id_ in found]
                refused += rows.num_rows - taken
                if taken:
                    cursor.execute(f"delete from t{at}")

    with closing(in_utc(judge)) as connection:
        connection.execute(JUDGE)
        changed = connection.execute(
            "select * from json_to_recordset(%s) r (type text, target text, given text[], stored text[], wide text[]) "
            "where not same(given, stored, wide)",
            [
                json.dumps(
                    [dict(zip(("type", "target", "given", "stored", "wide"), one, strict=True)) for one in stored]
                )
            ],
        ).fetchall()
    assert not changed, "\n".join(map(str, changed))
    assert len(stored) > refused / 8 > 0


def write(database, session, table, rows):
    """Returns how many rows were taken."""
    fitted, rejected = fit(rows, table, database.kind, (), database.session)
    fitted = fitted.filter(pa.array([row not in rejected for row in range(rows.num_rows)]))

    def attempt(start, stop):
        session.begin()
        try:
            database.writer(session, Destination(table), fitted[start:stop]).write(["insert"] * (stop - start))
        except BadRow:
            session.rollback()
            raise
        session.commit()

    return fitted.num_rows - len(list(failing_rows(fitted.num_rows, attempt)))
