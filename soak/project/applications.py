"""One application for each kind of source. Each writes rows of `id`, `version` and `amount`, and knows its commits."""

import json
import random
import threading
import time
from contextlib import closing, suppress

import psycopg
import pymysql
from confluent_kafka import KafkaException, Producer

from soak.project.checker import DELETED, Stream
from soak.project.readers import DOWN, TopicReader
from soak.shop import patiently

ACCOUNTS = 30


class Application:
    """Writes in threads of its own, unless it is held."""

    threads, pause = 1, 0.6
    has_changes = False  # Else it only adds rows.
    has_every_change = True
    can_verify = True
    total = None  # of `amount`, after every transaction

    def __init__(self, seed):
        self.chance, self.columns = random.Random(seed), []
        self._locks, self._closing = [threading.Lock() for _ in range(self.threads)], threading.Event()
        self._going = threading.Event()
        self._writers = [threading.Thread(target=self._write, args=[lock], daemon=True) for lock in self._locks]

    def start(self):
        self.release()
        for writer in self._writers:
            writer.start()

    def _write(self, lock):
        while not self._closing.wait(self.chance.expovariate(1 / self.pause)):
            with lock, suppress(*DOWN, psycopg.errors.DeadlockDetected, pymysql.InternalError):
                if self._going.is_set():
                    self.commit()

    def hold(self):
        self._going.clear()
        for lock in self._locks:
            with lock:
                pass

    def release(self):
        self._going.set()

    def close(self):
        self._closing.set()

    def add_column(self):
        self.columns.append(f"added{len(self.columns)}")

    def order_of(self, id_):
        """Rows with the same answer must arrive in the order of their ids."""
        return 0


class InDatabase(Application):
    def __init__(self, seed, database):
        super().__init__(seed)
        self.database = database

    def commit(self):
        with closing(self.database.connect()) as connection:
            (cursor := connection.cursor()).execute("begin")
            self.change(cursor)
            time.sleep(self.chance.expovariate(1 / 0.05))
            cursor.execute("commit" if self.chance.random() > 0.1 else "rollback")

    def add_column(self):
        super().add_column()
        default = self.chance.choice(["", "default 7"])
        self.database.run(f"alter table t add column {self.columns[-1]} integer {default}")

    def rows(self):
        return {id_: rest for id_, *rest in patiently(lambda: self.database.run("select id, version, amount from t"))}


class Orders(InDatabase):
    """Its transactions commit in another order than their serials."""

    threads, pause = 3, 1.2

    def __init__(self, seed, database):
        super().__init__(seed, database)
        database.run("create table t (id bigserial primary key, version integer default 0, amount integer)")
        self.source = {"table": "t", "serial": "id", "interval": "500ms"}

    def change(self, cursor):
        cursor.execute("insert into t (amount) select n from generate_series(1, %s) n", [self.chance.randint(1, 4)])

    def committed(self):
        return Stream.of_rows(self.rows())


class Changing(InDatabase):
    """Each transaction notes its changes in `journal`, which no service reads."""

    has_changes = True

    def __init__(self, seed, database, more=""):
        super().__init__(seed, database)
        database.run(
            f"create table t (id bigint primary key, version integer, amount integer{more})",
            "create table journal (id bigint, version integer, amount integer)",
        )
        for table in ("t", "journal"):
            database.insert(table, [(id_, 0, 0) for id_ in range(ACCOUNTS)], "id, version, amount")

    def _note(self, cursor, id_):
        cursor.execute("insert into journal select id, version, amount from t where id = %s", [id_])

    def _open(self, cursor):
        cursor.execute("insert into t (id, version, amount) values (%s, 0, 0)", [id_ := self.chance.getrandbits(50)])
        self._note(cursor, id_)
        return id_

    def _some(self, cursor):
        cursor.execute("select id from t")
        return self.chance.sample([id_ for (id_,) in cursor.fetchall()], 2)

    def committed(self):
        return Stream(patiently(lambda: self.database.run("select id, version, amount from journal")), self.rows())


class Stamped(Changing):
    """A row has the time at which its transaction began, so it can commit after later ones were read."""

    threads, pause, has_every_change = 2, 1.0, False

    def __init__(self, seed, database):
        super().__init__(seed, database, ", updated_at timestamptz not null default now()")
        self.source = {"table": "t", "follow": "timestamp", "timestamp": "updated_at", "interval": "500ms"}

    def change(self, cursor):
        id_ = self._open(cursor) if self.chance.random() < 0.5 else self._some(cursor)[0]
        cursor.execute(
            "update t set version = version + 1, amount = amount + 1, updated_at = now() where id = %s", [id_]
        )
        self._note(cursor, id_)


class Accounts(Changing):
    """Moves money, and opens and closes accounts."""

    total, pause = 0, 0.5

    def __init__(self, seed, database):
        super().__init__(seed, database)
        self.source = {"follow": "log", "tables": ["t"], "interval": "500ms"}

    def _add(self, cursor, id_, amount):
        cursor.execute("update t set version = version + 1, amount = amount + %s where id = %s", [amount, id_])
        self._note(cursor, id_)

    def change(self, cursor):
        (one, other), kind, amount = self._some(cursor), self.chance.random(), self.chance.randint(1, 50)
        if kind < 0.1 and one >= ACCOUNTS:
            cursor.execute("select amount from t where id = %s", [one])
            [amount] = cursor.fetchone()
            cursor.execute("delete from t where id = %s", [one])
            cursor.execute("insert into journal values (%s, %s, null)", [one, DELETED])
        else:
            self._add(cursor, self._open(cursor) if kind > 0.85 else one, -amount)
        self._add(cursor, other, amount)


class Events(Application):
    """Writes two partitions in Kafka transactions, and aborts one in five."""

    can_verify = False

    def __init__(self, seed, kafka):
        super().__init__(seed)
        self._topic, self._address, self._last, self._producer = kafka.new_topic(partitions=2), kafka.address, 0, None
        self._reader = TopicReader(kafka.address, self._topic, partitions=2)
        self.source = {"topic": self._topic, "columns": dict.fromkeys(["id", "version", "amount"], "bigint")}

    def _begin_anew(self):
        """That also ends the transaction that an error has left open."""
        settings = {"bootstrap.servers": self._address, "transactional.id": self._topic, "log_level": 0}
        producer = Producer(settings | {"reconnect.backoff.max.ms": 300, "error_cb": lambda _: None})
        producer.init_transactions(30)
        self._producer = producer

    def commit(self):
        try:
            if self._producer is None:
                self._begin_anew()
            self._producer.begin_transaction()
            for _ in range(self.chance.randint(1, 4)):
                self._last += 1
                row = {"id": self._last, "version": 0, "amount": self._last % 9} | dict.fromkeys(self.columns, 7)
                self._producer.produce(self._topic, json.dumps(row), partition=self.order_of(self._last))
            self._producer.flush(10)
            (self._producer.commit_transaction if self.chance.random() > 0.2 else self._producer.abort_transaction)(10)
        except KafkaException:
            self._producer = None

    def hold(self):
        super().hold()
        while self._producer is None:
            with suppress(KafkaException):
                self._begin_anew()

    def order_of(self, id_):
        return id_ % 2

    def committed(self):
        return Stream.of_rows({row["id"]: [row["version"], row["amount"]] for row in self._reader.rows()})


class Partner(Application):
    """Drops a file and its marker into a directory, and now and then one that it has sent before."""

    pause, can_verify = 3.0, False

    def __init__(self, seed, folder):
        super().__init__(seed)
        self._folder, self._sent, self._rows = folder, [], {}
        self.source = {"file": "in_*.csv", "watch": "500ms", "marker": ".done", "archive": "done", "fetch_count": 5}

    def commit(self):
        if self._sent and self.chance.random() < 0.15:
            number = self.chance.randrange(len(self._sent))
        else:
            rows = {100 * (number := len(self._sent)) + n: [0, n] for n in range(self.chance.randint(1, 15))}
            lines = [["id", "version", "amount", *self.columns]]
            lines += [[id_, *rest, *[7] * len(self.columns)] for id_, rest in rows.items()]
            self._sent.append("".join(",".join(map(str, line)) + "\n" for line in lines))
            self._rows |= rows
        self.send(number)

    def send(self, number):
        if not (file := self._folder / f"in_{number}.csv").exists():
            file.write_text(self._sent[number])
            file.with_suffix(".csv.done").touch()

    def order_of(self, id_):
        return id_ // 100

    def committed(self):
        return Stream.of_rows(dict(self._rows))
