"""Kills every role and server of a service that follows a log, while an application writes and a reader sums."""

import random
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import psycopg
import pymysql

from ismstream.producers.sources.log.administration import stored
from ismstream.state.store import State
from tests.rig import Rig
from tests.servers import until

ROLES = ("producer", "processor", "sink")


def loaded_at(rig):
    """The block with which the first load is whole, once that is read."""
    with State(rig.project.settings) as state:
        known = stored(state, task := state.existing_tasks().get("orders"))
        return task.last_block if known and known.tables and not known.loads else None


class LogStorm(ExitStack):
    """A subclass has `targets`, `_write`, and in `sums` a query whose values are equal after every transaction."""

    def __init__(self, seed, servers):
        super().__init__()
        self.random, self.snapshots, self.unequal = random.Random(seed), 0, []
        self.servers = {name: self.enter_context(kind()) for name, kind in servers.items()}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ismstream-soak-")))
        self.rig = self.enter_context(closing(Rig(self.folder / "project", self.servers["broker"])))
        self._done = threading.Event()

    def _watch(self):
        block = None
        while not self._done.wait(0.1):
            block = block or loaded_at(self.rig)
            if block and min(sink["block"] for sink in self.rig.status()["sinks"]) >= block:
                for name, target in self.targets.items():
                    with suppress(psycopg.OperationalError, pymysql.OperationalError):
                        [sums] = target.run(self.sums)
                        self.snapshots += 1
                        self.unequal += [f"a snapshot of {name} has the sums {sums}"] * (len(set(sums)) > 1)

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
