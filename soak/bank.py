"""pgbench writes while its database is followed by its log, and every role and server is killed at random."""

import json
import subprocess
import time
from collections import Counter

from soak.log_storm import LogStorm
from tests.file_servers import Place
from tests.log.follower import contents
from tests.scratch import Scratch
from tests.servers import Kafka, MariaDb, Postgres, program

BALANCES = {"accounts": "abalance", "tellers": "tbalance", "branches": "bbalance", "history": "delta"}
SUMS = "select " + ", ".join(f"(select coalesce(sum({of}), 0) from pgbench_{table})" for table, of in BALANCES.items())


def pgbench(source, *options, **streams):
    return subprocess.run(
        [program("pgbench"), *map(str, options), source.url], capture_output=True, text=True, **streams
    )


def make_bank(server, scale=1):
    pgbench(source := Scratch(server), "--initialize", f"--scale={scale}", check=True)
    source.run("alter table pgbench_history replica identity full")
    return source


class Bank(LogStorm):
    sums = SUMS

    def __init__(self, seed, accounts):
        kinds = {"source": lambda: Postgres(fsync="off"), "postgresql": lambda: Postgres(fsync="off"), "broker": Kafka}
        kinds["mariadb"] = lambda: MariaDb(innodb_flush_log_at_trx_commit=2)
        super().__init__(seed, kinds)
        self.source, self.lake = make_bank(self.servers["source"]), Place.local(self.folder / "lake")
        self.source.run(f"delete from pgbench_accounts where aid > {accounts}")
        self.script = self.folder / "script.sql"  # The standard transaction, over as many accounts as there are.
        standard = pgbench(self.source, "--show-script=tpcb-like").stderr
        self.script.write_text(standard.replace("100000 * :scale", str(accounts)))
        self.targets = {name: Scratch(self.servers[name]) for name in ("postgresql", "mariadb")}
        self.rig.systems(source=self.source, lake=self.lake, **self.targets)
        sinks = {name: {"system": name, "create": True} for name in self.targets}
        sinks["files"] = {"system": "lake", "file": "#TABLE_NAME#.jsonl", "if_exists": "append"}
        sinks["events"] = {"topic": "#TABLE_NAME#", "format": {"type": "debezium", "schemas": False}}
        self.rig.log_service(source={"fetch_count": accounts // 20}, sinks=sinks)

    def _write(self):
        while not self._done.is_set():
            if pgbench(
                self.source, "--no-vacuum", "--time=1", "--rate=100", "--client=2", f"--file={self.script}"
            ).returncode:
                time.sleep(0.3)

    def faults_found(self):
        found = list(self.unequal)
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
