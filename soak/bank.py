"""pgbench writes while its database is followed by its log, and every role and server is killed at random."""

import json
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import psycopg
import pymysql

from ismstream.producers.sources.log.administration import stored
from ismstream.state.store import State
from tests.file_servers import Place
from tests.log.follower import contents
from tests.rig import Rig
from tests.scratch import Scratch
from tests.servers import Kafka, MariaDb, Postgres, program, until

BALANCES = {"accounts": "abalance", "tellers": "tbalance", "branches": "bbalance", "history": "delta"}
SUMS = "select " + ", ".join(f"(select coalesce(sum({of}), 0) from pgbench_{table})" for table, of in BALANCES.items())
ROLES = ("producer", "processor", "sink")


def pgbench(source, *options, **streams):
    return subprocess.run(
        [program("pgbench"), *map(str, options), source.url], capture_output=True, text=True, **streams
    )


def make_bank(server, scale=1):
    pgbench(source := Scratch(server), "--initialize", f"--scale={scale}", check=True)
    source.run("alter table pgbench_history replica identity full")
    return source


def loaded_at(rig):
    """The block with which the first load is whole, once that is read."""
    with State(rig.project.settings) as state:
        known = stored(state, task := state.existing_tasks().get("orders"))
        return task.last_block if known and known.tables and not known.loads else None


class Bank(ExitStack):
    def __init__(self, seed, accounts):
        super().__init__()
        self.random, self.snapshots, self.unequal = random.Random(seed), 0, []
        kinds = {"source": lambda: Postgres(fsync="off"), "postgresql": lambda: Postgres(fsync="off"), "broker": Kafka}
        kinds["mariadb"] = lambda: MariaDb(innodb_flush_log_at_trx_commit=2)
        self.servers = {name: self.enter_context(kind()) for name, kind in kinds.items()}
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ismstream-soak-")))
        self.source, self.lake = make_bank(self.servers["source"]), Place.local(folder / "lake")
        self.source.run(f"delete from pgbench_accounts where aid > {accounts}")
        self.script = folder / "script.sql"  # The standard transaction, over as many accounts as there are.
        standard = pgbench(self.source, "--show-script=tpcb-like").stderr
        self.script.write_text(standard.replace("100000 * :scale", str(accounts)))
        self.targets = {name: Scratch(self.servers[name]) for name in ("postgresql", "mariadb")}
        self.rig = self.enter_context(closing(Rig(folder / "project", self.servers["broker"])))
        self.rig.systems(source=self.source, lake=self.lake, **self.targets)
        sinks = {name: {"system": name, "create": True} for name in self.targets}
        sinks["files"] = {"system": "lake", "file": "#TABLE_NAME#.jsonl", "if_exists": "append"}
        sinks["events"] = {"topic": "#TABLE_NAME#", "format": {"type": "debezium", "schemas": False}}
        self.rig.log_service(source={"fetch_count": accounts // 20}, sinks=sinks)
        self._done = threading.Event()

    def _write(self):
        while not self._done.is_set():
            if pgbench(
                self.source, "--no-vacuum", "--time=1", "--rate=100", "--client=2", f"--file={self.script}"
            ).returncode:
                time.sleep(0.3)

    def _watch(self):
        block = None
        while not self._done.wait(0.1):
            block = block or loaded_at(self.rig)
            if block and min(sink["block"] for sink in self.rig.status()["sinks"]) >= block:
                for name, target in self.targets.items():
                    with suppress(psycopg.OperationalError, pymysql.OperationalError):
                        [sums] = target.run(SUMS)
                        self.snapshots += 1
                        self.unequal += [(name, sums)] * (len(set(sums)) > 1)

    def _kill(self, victim):
        if victim in ROLES:
            with suppress(psutil.NoSuchProcess):
                self.rig.runs[-1].child(victim).kill()
        elif victim == "run":
            self.rig.runs[-1].kill()
            self.rig.start()
        else:
            self.servers[victim].crash()
            self.servers[victim].start()

    def storm(self, faults, say):
        """Each victim has its turn before any has a second."""
        threads, victims = [threading.Thread(target=work) for work in (self._write, self._watch)], ["producer"]
        try:
            for thread in threads:
                thread.start()
            self.rig.start()
            for number in range(faults):
                victims = victims or self.random.sample(everyone := [*ROLES, "run", *self.servers], len(everyone))
                self._moves_on()
                time.sleep(self.random.uniform(0, 0.5))
                say(f"fault {number + 1}: {victims[-1]}{'' if loaded_at(self.rig) else ', during the first load'}")
                self._kill(victims.pop())
            seen = self.snapshots
            until(lambda: self.snapshots > seen + 10 and self._moves_on(), 180)
        finally:
            self._done.set()
            for thread in threads:
                thread.join()
        self.rig.runs[-1].stop()
        self.rig.deliver()

    def _moves_on(self):
        def block():
            status = self.rig.status()
            assert status["state"] != "failed", status["error"]
            return min(sink["block"] for sink in status["sinks"])

        before = block()
        return until(lambda: block() > before, 180, "another block")

    def faults_found(self):
        found = [f"a snapshot of {name} has the sums {sums}" for name, sums in self.unequal]
        for table in (f"pgbench_{name}" for name in BALANCES):
            rows = contents(self.source, table)
            found += [f"{name}: {table} differs" for name, one in self.targets.items() if contents(one, table) != rows]
            lines = map(json.loads, (self.lake.folder / f"{table}.jsonl").read_text().splitlines())
            in_file = [(line["_serial"], line["_operation"][0], line) for line in lines]
            records = (json.loads(value) for _, value in self.servers["broker"].records(table))
            in_topic = [(one["source"]["serial"], one["op"].replace("c", "i"), one["after"]) for one in records]
            if [change[:2] for change in in_file] != [change[:2] for change in in_topic]:
                found.append(f"the file and the topic of {table} have different changes")
            found += [
                f"{name} of {table}: {why}"
                for name, own in (("file", in_file), ("topic", in_topic))
                for why in self._audit(table, own)
            ]
        return found

    def _audit(self, table, changes):
        """Every row is added once, and every later transaction is there once with its balance."""
        key, of = f"{table[8]}id".replace("hid", "aid"), BALANCES[table[8:]]
        if (serials := [serial for serial, _, _ in changes]) != sorted(set(serials)):
            yield "a serial is repeated or out of order"
        if sum(operation != "u" for _, operation, _ in changes) != self.source.count(table):
            yield "rows are missing or repeated"
        pairs = [(row[key], row[of]) for _, _, row in changes]
        if Counter(pairs if of == "delta" else dict(pairs).items()) != Counter(
            self.source.run(f"select {key}, {of} from {table}")
        ):
            yield "the last values are not the source's"


def bank(faults, seed, accounts=100_000, say=lambda _: None):
    """Returns what is wrong after so many faults."""
    with Bank(seed, accounts) as site:
        site.storm(faults, say)
        found, count = site.faults_found(), site.source.count("pgbench_history")
        say(f"{count:,} transactions, {site.snapshots:,} snapshots: {found or 'all equal'}")
        return found
