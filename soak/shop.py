"""Writers that commit out of order and roll back, and that end a day now and then, which resets the serial."""

import logging
import random
import threading
import time
from contextlib import closing, suppress
from datetime import date, timedelta

import psycopg

FIRST_DAY = date(2020, 1, 1)
END = "END"
_WRITERS = 4
logging.getLogger("psycopg").setLevel(logging.ERROR)  # It reports each rollback that a fault cuts short.


def table(day):
    return f"orders_{FIRST_DAY + timedelta(day):%Y%m%d}"


def patiently(action):
    """The source may be down or frozen."""
    while True:
        with suppress(psycopg.OperationalError, psycopg.InterfaceError):
            return action()
        time.sleep(0.2)


class Shop(threading.Thread):
    def __init__(self, source, seed, day_seconds):
        super().__init__(daemon=True)
        self.source, self.chance, self.day_seconds = source, random.Random(seed), day_seconds
        self.day, self.closing = 0, threading.Event()
        self._open(0)

    def _open(self, day):
        columns = f"seq bigserial primary key, day integer not null default {day}, note text not null"
        patiently(lambda: self.source.run(f"create table if not exists {table(day)} ({columns})"))

    def _write(self, chance, until):
        while time.monotonic() < until and not self.closing.is_set():
            with suppress(psycopg.OperationalError, psycopg.InterfaceError), closing(self.source.connect()) as link:
                while time.monotonic() < until and not self.closing.is_set():
                    with link.transaction(force_rollback=chance.random() < 0.1):
                        statement = f"insert into {table(self.day)} (note) select %s || n from generate_series(1, %s) n"
                        link.execute(statement, [f'{chance.random()}, "é"\n', chance.randint(1, 5)])
                        time.sleep(chance.expovariate(1 / 0.15))
            time.sleep(0.2)

    def run(self):
        while True:
            until = time.monotonic() + self.day_seconds * self.chance.uniform(0.5, 1.5)
            chances = [random.Random(self.chance.random()) for _ in range(_WRITERS)]
            writers = [threading.Thread(target=self._write, args=[chance, until], daemon=True) for chance in chances]
            for step in ("start", "join"):
                for writer in writers:
                    getattr(writer, step)()
            if self.closing.is_set():
                return
            self._open(self.day + 1)
            name = table(self.day)
            # The lock waits for a commit whose answer was lost.
            marker = (
                f"insert into {name} (note) select '{END}' where not exists (select from {name} where note = '{END}')"
            )
            patiently(lambda name=name, marker=marker: self.source.run("begin", f"lock table {name}", marker, "commit"))
            self.day += 1

    def close(self):
        """Returns the committed rows."""
        self.closing.set()
        self.join()
        days = " union all ".join(f"select day, seq, note from {table(day)}" for day in range(self.day + 1))
        return self.source.run(f"select * from ({days}) days where note <> '{END}'")
