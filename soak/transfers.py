"""Money moves between accounts in MySQL or MariaDB, and whole customers go by cascade, while all is killed."""

import random
import threading
from contextlib import closing, suppress

import pymysql

from soak.log_storm import LogStorm
from tests.log.follower import contents
from tests.log.mysql.servers import followed, on, replicate, take_address
from tests.scratch import Scratch
from tests.servers import Kafka, MariaDb, MySql, Postgres, until

SOURCES = {"mysql": MySql, "mariadb": MariaDb}
TABLES = {
    "customers": "id bigint primary key",
    "accounts": "id bigint auto_increment primary key, customer bigint not null, balance decimal(14, 2), "
    "foreign key (customer) references customers (id) on delete cascade on update cascade",
    "cards": "id bigint auto_increment primary key, account bigint, credit int, "
    "foreign key (account) references accounts (id) on delete cascade",
}


class Transfers(LogStorm):
    """Rows that a cascade deletes still hold their money, so one that a target keeps shows in its total."""

    def __init__(self, seed, kind, customers):
        servers = {
            "source": lambda: followed(kind, server_id=1),
            "target": lambda: Postgres(fsync="off"),
            "broker": Kafka,
        }
        super().__init__(seed, servers)
        self.replica = self.enter_context(followed(kind, server_id=2))
        replicate(self.replica, self.servers["source"])
        self.source, self.targets = Scratch(self.servers["source"]), {"target": Scratch(self.servers["target"])}
        self.source.run(*(f"create table {table} ({columns})" for table, columns in TABLES.items()))
        self.source.insert("customers", [(id_,) for id_ in range(customers)])
        self.source.run(*["insert into accounts (customer, balance) select id, 100 from customers"] * 2)
        self.source.run("insert into cards (account, credit) select id, 5 from accounts")
        self.sums = f"select (select sum(balance) from accounts) + (select sum(credit) from cards), {210 * customers}"
        self.rig.systems(source=self.source, **self.targets)
        self.rig.log_service(source={"fetch_count": customers // 4}, sinks={"copy": {"create": True}})
        self.transactions, self._customers, self._writing = 0, customers, threading.Lock()

    def _transfer(self, cursor, chance):
        def value(sql):
            cursor.execute(sql)
            return cursor.fetchone()[0]

        def some_account():
            return value(
                f"select coalesce(min(id), 1) from accounts where id >= {chance.randrange(2 * self._customers)}"
            )

        account, other, amount = some_account(), some_account(), chance.randrange(1, 50)
        owner, new = value(f"select max(customer) from accounts where id = {other}"), chance.getrandbits(60)
        own = f"select id from accounts where customer = {owner}"
        match chance.choice(["move"] * 5 + ["open", "close", "renumber"]):
            case "move":
                cursor.execute(f"update accounts set balance = balance - {amount} where id = {other}")
            case "open":
                cursor.execute(f"insert into customers values ({new})")
                cursor.execute(f"insert into accounts (customer, balance) values ({new}, {-amount - 1})")
                cursor.execute("insert into cards (account, credit) values (last_insert_id(), 1)")
            case "close":
                amount = value(f"select sum(balance) from accounts where customer = {owner}")
                amount += value(f"select sum(credit) from cards where account in ({own})")
                cursor.execute(f"delete from customers where id = {owner}")
            case "renumber":
                cursor.execute(f"update customers set id = {new} where id = {owner}")
                amount = 0
        cursor.execute(f"update accounts set balance = balance + {amount} where id = {account}")
        return bool(cursor.rowcount or not amount)

    def _write(self):
        chance = random.Random(self.random.random())
        while not self._done.wait(0.1):
            with self._writing, suppress(pymysql.Error), closing(self.source.connect()) as connection:
                for _ in range(20):
                    (cursor := connection.cursor()).execute("begin")
                    is_kept = self._transfer(cursor, chance) and chance.random() > 0.1
                    cursor.execute("commit" if is_kept else "rollback")
                    self.transactions += is_kept

    def promote(self):
        """The replica has all that was committed, as with semi-synchronous replication. The service has not."""
        source = self.servers["source"]
        with self._writing:
            on(self.replica, self.source).run("stop replica", "start replica")  # It waits a minute after a crash.
            self.source.run("create table ismstream_promoted (n int)")
            until(lambda: on(self.replica, self.source).run("show tables like 'ismstream_promoted'"), 180)
            take_address(self.replica, source)
            self.servers["source"] = self.source.server = self.replica

    def _kill(self, victim):
        if victim == "source" and self.servers["source"] is not self.replica:
            self.promote()
        else:
            super()._kill(victim)


def transfers(kind, faults, seed, customers=20_000, say=lambda _: None):
    """Returns what is wrong after so many faults. The first kill of the source promotes its replica."""
    with Transfers(seed, SOURCES[kind], customers) as site:
        site.storm(faults, say)
        target = site.targets["target"]
        found = site.unequal + [
            f"{name} differs" for name in TABLES if contents(target, name) != contents(site.source, name)
        ]
        say(f"{site.transactions:,} transactions, {site.snapshots:,} snapshots: {found or 'all equal'}")
        return found
