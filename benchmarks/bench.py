"""Real servers with their default durability, and one timed transfer through the real command."""

import os
import shutil
import sqlite3
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from tests.file_servers import Place
from tests.rig import Rig
from tests.scratch import Scratch
from tests.servers import Kafka, MariaDb, Postgres, until

COLUMNS = (
    "seq bigint primary key, customer_id integer, product_id integer, qty integer, amount numeric(12, 2), "
    "region text, note text, ordered_at timestamptz"
)
NAMES = ["seq", "customer_id", "product_id", "qty", "amount", "region", "note", "ordered_at"]
MAPPING = {name: name for name in NAMES} | {"amount": "amount * qty"}
FINGERPRINT = "select count(*), sum(hashtext(row({})::text)::bigint) from {}"


def add_orders(first, last, *, gaps=False):
    return (
        f"insert into orders select n + {'n / 99' if gaps else 0}, n % 50000, n % 997, 1 + n % 9, "
        "n % 99999 / 100.0, (array['eu', 'us', 'asia'])[1 + n % 3], 'order ' || md5(n::text), "
        f"timestamptz '2024-01-01' + n * interval '1.234 s' from generate_series({first}, {last}) n"
    )


@dataclass
class Result:
    seconds: float
    start_up: float
    megabytes: dict[str, float]  # the peak of each process, shared pages and all
    role_seconds: dict[str, float] = field(default_factory=dict)  # processor time
    cpu_seconds: float = 0  # of the whole machine, so the servers' too
    memory: float = 0  # the peak of all its processes together, in MB, with shared pages counted once


class Stopwatch:
    """From its creation to `stop`: time, processor time, and the memory of a process with its children."""

    weighs = False  # Reading the memory takes a twentieth of a core, so a run that is timed does without.

    def __init__(self, pid):
        self._process, self._memory, self._done = psutil.Process(pid), 0, threading.Event()
        self._started, self._busy = time.monotonic(), _busy_seconds()
        if self.weighs:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while not self._done.wait(0.2):
            with suppress(psutil.Error):
                family = [self._process, *self._process.children(recursive=True)]
                self._memory = max(self._memory, sum(one.memory_full_info().pss for one in family) / 2**20)

    def stop(self, start_up=0):
        self._done.set()
        return Result(time.monotonic() - self._started, start_up, {}, {}, _busy_seconds() - self._busy, self._memory)


def _busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.system + times.softirq


class Bench(ExitStack):
    @cached_property
    def postgres(self):
        return self._postgres("replica")

    @cached_property
    def logical(self):
        return self._postgres("logical")

    def _postgres(self, wal_level):
        # Without this, a checkpoint or a vacuum would fall into some runs and not into others.
        quiet = {"max_wal_size": "16GB", "checkpoint_timeout": "1h", "autovacuum": "off"}
        quiet |= {"wal_level": wal_level, "wal_sender_timeout": 0, "wal_receiver_timeout": 0}
        # A scan may else begin in the middle of a table, and a peer's last row would not be the highest.
        return self.enter_context(Postgres(**quiet, synchronize_seqscans="off"))

    @cached_property
    def mariadb(self):
        return self.enter_context(MariaDb())

    @cached_property
    def kafka(self):
        return self.enter_context(Kafka())

    def orders(self, rows, *, gaps=False, server=None):
        """With `gaps`, one serial in a hundred is missing, as after rollbacks."""
        source = Scratch(server or self.postgres)
        source.run(
            f"create table orders ({COLUMNS.replace('bigint', 'bigserial')})",
            add_orders(1, rows, gaps=gaps),
            "vacuum analyze orders",
        )
        return source

    def target(self, *setup, server=None):
        target = Scratch(server or self.postgres)
        target.run(f"create table copy ({COLUMNS})", *setup, "checkpoint")
        return target

    def drop(self, *databases):
        for database in databases:
            with closing(database.server.connect()) as connection:
                connection.execute(f"drop database {database.name} with (force)")

    def transfer(self, source, targets, *, local=False, sink=None, read=None, code=None, afterwards=None, **sections):
        """Time the table `orders`, from the moment its lock is released to the last commit.

        Until then it is locked, and a second service of one row shows when all roles are up.
        `code` is another checkout, to be run in place of this one. Files are named after their last serial.
        """
        folder = Path(tempfile.mkdtemp(prefix="ismstream-benchmark-"))
        rig = Rig(folder, None if local else self.kafka)
        rig.environment, rig.forks = dict(os.environ), False  # Fault points off.
        rig.environment |= {"PYTHONPATH": code, "PYTHONSAFEPATH": "1"} if code else {}
        first = Scratch(folder=folder).make_orders(1).make_copy()
        systems = {f"target{n}": target for n, target in enumerate(targets)}
        rig.systems(source=source, first=first, **systems)
        rig.service("first", source={"system": "first"}, sinks={"copy": {"system": "first"}})
        sinks = {name: {"system": name, **({"columns": MAPPING} if sink is None else sink)} for name in systems}
        rig.service(source={"interval": "1s", **(read or {})}, sinks=sinks, **sections)
        [last] = source.column("select max(seq) from orders")
        lock, launched = source.begin("lock table orders"), time.monotonic()
        run = rig.start()
        try:
            until(lambda: first.count("copy"), 90)
            start_up = time.monotonic() - launched
            with closing(sqlite3.connect(folder / ".ismstream/state.db")) as state:  # of any version
                until(lambda: not state.execute("select 1 from ismstream_progress where seen_at is null").fetchall())
            time.sleep(1)
            roles = {role: run.child(role) for role in ("producer", "processor", "sink")}
            roles["Kafka"] = run.child("kafka.Kafka") if local else psutil.Process(self.kafka.host.broker.process.pid)
            before = {role: sum(process.cpu_times()[:2]) for role, process in roles.items()}
            lock.execute("commit")
            stopwatch = Stopwatch(run.process.pid)
            for target in targets:
                if isinstance(target, Place):
                    while not any(target.folder.glob(f"{last}.*")):
                        assert "stopped" not in run.log, run.log
                        time.sleep(0.02)
                    continue
                with closing(target.connect()) as connection:
                    cursor, serial = connection.cursor(), None
                    while serial != (str(last),):
                        assert "stopped" not in run.log, run.log
                        time.sleep(0.02)
                        cursor.execute("select last_serial from ismstream_checkpoint")
                        serial = cursor.fetchone()
            result = stopwatch.stop(start_up)
            result.role_seconds = {role: sum(one.cpu_times()[:2]) - before[role] for role, one in roles.items()}
            result.megabytes = {"run": peak(run.process.pid)} | {role: peak(one.pid) for role, one in roles.items()}
            if afterwards:
                afterwards(rig)
            return result
        finally:
            run.kill()
            lock.connection.close()
            shutil.rmtree(folder)

    def copy(self, source, count=1, setup=(), arrive="true", **options):
        """A transfer into new PostgreSQL tables, which are compared with the source and dropped."""
        targets = [self.target(*setup) for _ in range(count)]
        result = self.transfer(source, targets, **options)
        columns = options.get("sink", {"columns": MAPPING}).get("columns", dict(enumerate(NAMES))).values()
        expected = source.run(FINGERPRINT.format(", ".join(columns), f"orders where {arrive}"))
        for target in targets:
            assert target.run(FINGERPRINT.format(", ".join(NAMES), "copy")) == expected
        self.drop(*targets)
        return result

    def copy_to_mariadb(self, source, **options):
        target = Scratch(self.mariadb)
        target.run(f"create table copy ({COLUMNS.replace('timestamptz', 'datetime(6)')})")
        result = self.transfer(source, [target], **options)
        total = "select count(*), sum(seq), sum({}) from {}"
        assert target.run(total.format("amount", "copy")) == source.run(total.format(MAPPING["amount"], "orders"))
        target.run(f"drop database {target.name}")
        return result


def peak(pid):
    """The most memory that a process has had resident, in MB. Linux only."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


def rounds_of(name, rounds):
    """Kafka Connect takes minutes for a run, and is further behind than runs differ."""
    return 1 if name in ("debezium", "connect", "Kafka Connect") else rounds


def compare(rows, rounds, **contenders):
    """Run the contenders in turn, print each one's median and range, and return the medians in rows a second."""
    speeds, last = {name: [] for name in contenders}, {}
    for round_ in range(rounds := int(os.environ.get("ISMSTREAM_ROUNDS", rounds))):
        due = (name for name in contenders if round_ < rounds_of(name, rounds))
        for name in sorted(due, reverse=bool(round_ % 2)):
            last[name] = outcome = contenders[name]()
            speeds[name].append(rows / getattr(outcome, "seconds", outcome))
    for name, found in speeds.items():
        print(f"  {name:<14}{statistics.median(found):>10,.0f} rows/s  ({min(found):,.0f} to {max(found):,.0f})")
        if roles := getattr(last[name], "role_seconds", None):
            print(
                f"    CPU s: {last[name].cpu_seconds:.1f}, of which",
                ", ".join(f"{role} {s:.1f}" for role, s in roles.items()),
            )
    return [statistics.median(found) for found in speeds.values()]
