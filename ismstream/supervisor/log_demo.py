"""`ismstream demo --follow log`: a shop's whole database in a PostgreSQL of its own, and a mirror that follows it."""

import os
import random
import secrets
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psycopg

from ismstream.model.errors import IsmError, WrongCall
from ismstream.model.parent_death import die_with
from ismstream.supervisor.broker import free_port
from ismstream.supervisor.demo import run_project

_PROJECT = """\
kafka: local
systems:
  shop: {url}/shop
  warehouse: {url}/warehouse
"""
_SERVICE = """\
source: {system: shop, follow: log}
sinks:
  warehouse: {system: warehouse, create: true, new_columns: add}
"""
_TABLES = """
create table customers (id serial primary key, name text, spent numeric(12, 2) default 0);
create table orders (
  id serial primary key, customer integer references customers on delete cascade, amount numeric(12, 2),
  ordered_at timestamptz default now()
);
insert into customers (name) select 'customer ' || n from generate_series(1, 1000) n;
"""
_START_SECONDS = 60


def _program(name: str) -> str:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if found := shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, debian))):
        return found
    raise WrongCall(f"PostgreSQL's {name} is not installed", "Install its server, or leave --follow out.")


@contextmanager
def _server() -> Iterator[str]:
    """Gives its URL, without a database."""
    initdb, postgres, password, port = _program("initdb"), _program("postgres"), secrets.token_hex(16), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="ismstream-demo-") as folder:
        Path(folder, "password").write_text(password)
        for path in (folder, f"{folder}/password") if user else ():
            shutil.chown(path, str(user))
        start = partial(subprocess.Popen, cwd=folder, user=user, stdout=subprocess.DEVNULL)
        login = ["-U", "demo", "--pwfile=password", "--auth=scram-sha-256"]
        if start([initdb, "-D", "data", *login, "-E", "UTF8", "--no-locale", "--no-sync"]).wait():
            raise IsmError("initdb has failed")
        place = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        server = start(
            [postgres, "-D", "data", *place, "--wal_level=logical", "--log_min_messages=panic"],
            start_new_session=True,  # Ctrl-C is for the workers, which still need it.
            preexec_fn=partial(die_with, os.getpid()),
        )
        try:
            _create_databases(url := f"postgresql://demo:{password}@127.0.0.1:{port}")
            yield url
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


def _create_databases(url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with suppress(psycopg.OperationalError), psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute("create database shop")
            connection.execute("create database warehouse")
            return
        time.sleep(0.1)
    raise IsmError("the demo's PostgreSQL has not started")


def _trade(url: str, stop: threading.Event) -> None:
    chance = random.Random()
    with psycopg.connect(f"{url}/shop") as shop:
        while not stop.wait(0.01):
            order = {"customer": chance.randint(1, 1000), "amount": chance.randrange(100, 50000)}
            shop.execute("update customers set spent = spent + %(amount)s / 100.0 where id = %(customer)s", order)
            shop.execute(
                "insert into orders (customer, amount) select id, %(amount)s / 100.0 from customers "
                "where id = %(customer)s",
                order,
            )
            if chance.random() < 0.02:
                shop.execute("delete from customers where id = %(customer)s", order)
            shop.commit()


def _compare(url: str) -> bool:
    are_equal = True
    with psycopg.connect(f"{url}/shop") as shop, psycopg.connect(f"{url}/warehouse") as warehouse:
        for table in ("customers", "orders"):
            wanted, found = (one.execute(f"select * from {table} order by id").fetchall() for one in (shop, warehouse))
            verdict = "equal to the source" if found == wanted else f"DIFFERENT from the source's {len(wanted):,}"
            print(f"{table}: {len(found):,} rows, {verdict}")
            are_equal &= found == wanted
    return are_equal


def run_log_demo(seconds: float | None) -> bool:
    with _server() as url, tempfile.TemporaryDirectory(prefix="ismstream-demo-") as folder:
        with psycopg.connect(f"{url}/shop") as shop:
            shop.execute(_TABLES)
        files = {"ismstream.yaml": _PROJECT.format(url=url), "topics/shop.yaml": _SERVICE}
        return run_project(Path(folder), files, partial(_trade, url), partial(_compare, url), seconds)
