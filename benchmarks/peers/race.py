"""Each shape of row through each contender in turn, with every target compared with the source."""

import os
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks.bench import COLUMNS, Stopwatch, rounds_of
from benchmarks.peers import others
from tests.scratch import Scratch

_ROUNDS = int(os.environ.get("ISMSTREAM_ROUNDS", 3))
_WIDE = {
    "integer": "n % 1000 + {}",
    "numeric(12, 2)": "(n + {}) % 99999 / 100.0",
    "text": "left(md5((n + {})::text), 12)",
}


@dataclass
class Shape:
    rows: int
    columns: str
    values: str | None = None  # for each n; None for the orders of the other benchmarks
    server: str = "postgres"
    batch: int = 10_000  # of Kafka Connect, whose memory does not hold more large rows


def _wide():
    kinds = list(_WIDE) * 20
    columns = ", ".join(f"c{at} {kind}" for at, kind in enumerate(kinds))
    return Shape(
        100_000,
        f"seq bigint primary key, {columns}",
        ", ".join(_WIDE[kind].format(at) for at, kind in enumerate(kinds)),
        batch=2000,
    )


SHAPES = {
    "narrow": Shape(1_000_000, COLUMNS),
    "wide": _wide(),
    "large": Shape(
        4000,
        "seq bigint primary key, body text",
        "(select string_agg(md5((n * 2000 + m)::text), '') from generate_series(1, 1600) m)",
        batch=200,
    ),
    "mariadb": Shape(200_000, COLUMNS, server="mariadb"),
}


def _source(bench, shape):
    if shape.values is None:
        return bench.orders(shape.rows)
    source = Scratch(bench.postgres)
    source.run(
        f"create table orders ({shape.columns.replace('bigint', 'bigserial')})",
        f"insert into orders select n, {shape.values} from generate_series(1, {shape.rows}) n",
        "vacuum analyze orders",
    )
    return source


def _fingerprint(database, table, shape):
    if shape.server == "postgres":
        return database.run(f"select count(*), sum(hashtext(t::text)::bigint) from {table} t")
    moment = (
        "timestampdiff(microsecond, '2024-01-01', ordered_at)"
        if database.dialect == "mysql"
        else "extract(epoch from ordered_at - '2024-01-01') * 1000000"
    )
    numbers = f"sum(seq * qty + customer_id * product_id), sum(amount), sum({moment})"
    return database.run(
        f"select count(*), {numbers}, count(distinct note), max(note), sum(length(region)) from {table}"
    )


def _ours(bench, source, target):
    return bench.transfer(source, [target], sink={})


def race(bench, name):
    shape = SHAPES[name]
    source = _source(bench, shape)
    contenders = {
        "COPY pipe": others.pipe,
        "ismstream": _ours,
        "dlt": partial(others.dlt, file_format="parquet"),
        "dlt, CSV": partial(others.dlt, file_format="csv"),
        "Kafka Connect": partial(others.connect, batch=shape.batch),
    }
    left_out = ["COPY pipe", "dlt, CSV"] * (name == "mariadb") + os.environ.get("ISMSTREAM_WITHOUT", "").split(";")
    results, expected = {who: [] for who in contenders if who not in left_out}, _fingerprint(source, "orders", shape)
    for round_ in range(1 + _ROUNDS):
        Stopwatch.weighs = round_ == 0  # which also warms the broker up
        due = (who for who in results if _ROUNDS - round_ < rounds_of(who, 1 + _ROUNDS))
        for who in sorted(due, reverse=bool(round_ % 2)):
            target = Scratch(getattr(bench, shape.server))
            is_postgres = shape.server == "postgres"
            columns = shape.columns if is_postgres else shape.columns.replace("timestamptz", "datetime(6)")
            target.run(f"create table copy ({columns})", *["checkpoint"] * is_postgres)
            results[who].append(contenders[who](bench, source, target))
            assert (found := _fingerprint(target, "copy", shape)) == expected, (who, found, expected)
            bench.drop(target) if is_postgres else target.run(f"drop database {target.name}")
    bench.drop(source)
    memories = {who: found.pop(0).memory if found[1:] else 0 for who, found in results.items()}
    ours = median(shape.rows / one.seconds for one in results["ismstream"])
    print(f"  {shape.rows:,} rows: rows/s (range), ours to theirs, CPU s for a million rows, MB, start-up s")
    for who, found in results.items():
        speeds = [shape.rows / one.seconds for one in found]
        cpu, start_up = (median(getattr(one, what) for one in found) for what in ("cpu_seconds", "start_up"))
        speed = f"{median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"
        costs = f"{cpu * 1e6 / shape.rows:10,.1f}{memories[who]:7,.0f}{start_up:6.1f}"
        print(f"  {who:<20}{speed:>30}{ours / median(speeds):8.2f}{costs}", flush=True)
        if roles := {
            role: median(one.role_seconds[role] for one in found) * 1e6 / shape.rows for role in found[0].role_seconds
        }:
            print(f"    of which {', '.join(f'{role} {seconds:.1f}' for role, seconds in roles.items())}")
