"""`ismstream demo`: a shop that takes orders, and two tables and a file that follow it."""

import csv
import itertools
import logging
import random
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from decimal import Decimal
from functools import partial
from pathlib import Path

from ismstream.config.loader import PROJECT_FILE, load_project
from ismstream.supervisor.supervisor import ROLES, Supervisor

log = logging.getLogger("ismstream")

_PROJECT = """\
kafka: local
systems:
  shop: sqlite:///shop.db
  warehouse: sqlite:///warehouse.db
  archive: file:archive
"""
_SERVICE = """\
source:
  system: shop
  table: orders
  serial: seq
  interval: 200ms
sinks:
  all:
    system: warehouse
    table: orders
    create: true
  europe:
    system: warehouse
    table: eu_totals
    create: true
    where: region = 'eu'
    columns:
      seq: seq
      total: amount * qty
  archive:
    system: archive
    file: orders.csv
    if_exists: append
"""
_TABLE = """
pragma journal_mode = wal;
create table orders (
  seq integer primary key autoincrement, customer text, region text, amount decimal(12, 2), qty integer,
  ordered_at timestamp default current_timestamp
);
"""


def _take_orders(file: Path, stop: threading.Event) -> None:
    chance = random.Random()
    with closing(sqlite3.connect(file)) as shop:
        for batch in itertools.count():
            orders = [
                (
                    f"customer {batch}-{n}",
                    chance.choice(["eu", "us", "asia"]),
                    chance.randrange(100, 50000) / 100,
                    chance.randint(1, 5),
                )
                for n in range(chance.randint(20, 80))
            ]
            with shop:
                shop.executemany("insert into orders (customer, region, amount, qty) values (?, ?, ?, ?)", orders)
            if stop.wait(0.1):
                return


def _compare(folder: Path) -> bool:
    with (
        closing(sqlite3.connect(folder / "shop.db")) as shop,
        closing(sqlite3.connect(folder / "warehouse.db")) as warehouse,
    ):
        orders = shop.execute("select * from orders order by seq").fetchall()
        copies = warehouse.execute("select * from orders order by rowid").fetchall()
        totals = [(seq, Decimal(total)) for seq, total in warehouse.execute("select * from eu_totals order by rowid")]
    expected = [(seq, Decimal(str(amount)) * qty) for seq, _, region, amount, qty, _ in orders if region == "eu"]
    with (folder / "archive" / "orders.csv").open(newline="") as file:
        _, *lines = csv.reader(file)
    filed = [(int(seq), who, region, float(amount), int(qty), at) for seq, who, region, amount, qty, at in lines]
    outcomes = [("orders", copies, orders), ("eu_totals", totals, expected), ("orders.csv", filed, orders)]
    for table, found, wanted in outcomes:
        verdict = (
            "equal to the source, in serial order"
            if found == wanted
            else f"DIFFERENT from the source's {len(wanted):,}"
        )
        print(f"{table}: {len(found):,} rows, {verdict}")
    return all(found == wanted for _, found, wanted in outcomes)


def run_project(
    folder: Path,
    files: dict[str, str],
    write: Callable[[threading.Event], None],
    compare: Callable[[], bool],
    seconds: float | None,
) -> bool:
    """Runs it beside a writer. Returns whether all went well."""
    (folder / "topics").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    writer = threading.Thread(target=write, args=[stop := threading.Event()], daemon=True)
    writer.start()
    log.info("the demo's project is in %s; try `ismstream -C %s status`. Ctrl-C ends it", folder, folder)
    began: list[float] = []

    def time_is_up() -> bool:
        began[:] = began or [time.monotonic()]  # The first call comes when Kafka is ready.
        if seconds is not None and time.monotonic() >= began[0] + seconds:
            stop.set()
        return not writer.is_alive()

    try:
        ended = Supervisor(load_project(folder), (*ROLES, "console"), listen=None).run(time_is_up)
        timed_out = stop.is_set()
    finally:
        stop.set()
        writer.join()
    return ended and (not timed_out or compare())


def run_demo(seconds: float | None) -> bool:
    with tempfile.TemporaryDirectory(prefix="ismstream-demo-") as scratch:
        folder, files = Path(scratch), {PROJECT_FILE: _PROJECT, "topics/orders.yaml": _SERVICE}
        with closing(sqlite3.connect(folder / "shop.db")) as shop:
            shop.executescript(_TABLE)
        return run_project(folder, files, partial(_take_orders, folder / "shop.db"), partial(_compare, folder), seconds)
