"""Rounds of events and faults on a whole project. After each, every sink must come to equal its source."""

import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from soak.project.events import Events
from soak.project.operator import Finding, Operator
from soak.project.safeguards import OFF
from soak.project.site import Site
from soak.storm import Storm
from tests.servers import until

SERVICES = ("serial", "timestamp", "wal", "binlog", "topic", "files")
_BURSTS = 3  # in a round


class Soak:
    def __init__(self, site, seed, faults, most, say):
        self.most = most
        self.site, self.say, self.chance, self.faults = site, say, random.Random(seed), faults
        self.operator, self.done, self.began = Operator(site, say), Counter(), time.monotonic()
        self.events, self._pool = Events(site, self.operator, self.chance), ThreadPoolExecutor(8)
        self._ended, self._in_burst, self._turns = threading.Event(), threading.Lock(), {}

    def _note(self, *names):
        self.done.update(names)
        self.say(f"{time.monotonic() - self.began:4.0f} s, {self.done.total():4} faults: {', '.join(names)}")

    def _burst(self):
        with self._in_burst:
            self._note(*self.storm.burst(max(1, self.faults - self.done.total()), self.most))

    def _watch_broker(self):
        """One that is started again at the end of a burst can fail later, while a command waits for it."""
        broker = self.site.kafka.host.broker
        while not self._ended.wait(1):
            with self._in_burst:
                if broker.process.poll() is not None and not self._ended.is_set():
                    ending = (broker.folder / "broker.log").read_text(errors="replace")[-2000:]
                    self.say(f"     the broker has ended by itself, and is started again: {ending}")
                    broker.start()

    def _upgrade(self, at):
        self.site.trees[at] = None
        run = self.storm.runs[at]
        run.stop() if self.chance.random() < 0.5 else run.kill()
        self.storm.runs[at] = self.site.start_host(at)
        self._note("upgrade a host")

    def begin(self, *, upgrades):
        site = self.site
        if upgrades:
            site.use_the_release()
        (serial := site.add_service("serial")).application.start()
        self.storm = Storm(site, self.chance)
        self._watchers = [self._pool.submit(self._watch_broker)]
        until(serial.sinks["topic"].read, 120, "the first rows")
        for at in range(2 * upgrades):
            self._burst()
            self._upgrade(at)
            until(self.operator.statuses, 120, "the state database's migration")
        others = [site.add_service(name) for name in SERVICES[1:]]
        self.operator.await_equal(*others)  # From here on, a log has every change.
        for service in others:
            service.application.start()
        self._watchers.append(self._pool.submit(self._watch_totals))
        self.settle()

    def _watch_totals(self):
        while not self._ended.wait(1):
            self.operator.look_at_totals()

    def _next(self, kinds):
        """Each has its turn before any has a second."""
        turns = self._turns.setdefault(id(kinds), [])
        turns += [] if turns else self.chance.sample(kinds, len(kinds))
        return turns.pop()

    def round(self, chosen=None):
        """`chosen` names an event, and the service that it is for."""
        events, services, steps = self.events, list(self.site.services.values()), []
        events.back_up()
        if chosen is not None:
            planned = [(getattr(events, event), *map(self.site.services.get, names)) for event, *names in chosen]
        elif self.chance.random() < 0.4:
            planned = [(self._next(events.of_the_site),)]
        else:
            planned = []
            for event in (self._next(events.of_a_service) for _ in range(4)):
                if suited := [service for service in services if events.suits(event, service)]:
                    services.remove(service := self.chance.choice(suited))
                    planned.append((event, service))
        for event, *service in planned:
            self.say(f"     {event.__name__.replace('_', ' ')}{''.join(f': {one.name}' for one in service)}")
            steps.append(event(*service))
            self.done[event.__name__.replace("_", " ")] += 1
        under_way = [self._pool.submit(step) for step in steps if step]
        self._burst()
        for _ in range(_BURSTS - 1):  # These fall on the recovery.
            if self.done.total() < self.faults:
                time.sleep(self.chance.uniform(0, 5))
                self._burst()
        for step in under_way:
            step.result()
        self.settle()

    def settle(self):
        with self.operator.holding() as services:
            self.operator.await_equal(*services)
        for watcher in self._watchers:
            if watcher.done():
                watcher.result()

    def end(self):
        for service in self.site.services.values():
            service.application.hold()
        self.operator.await_equal(*self.site.services.values())
        for run in self.storm.runs:
            run.stop()
        if left := [
            *self.site.postgres.prepared(),
            *self.site.mariadb.prepared(),
            *self.site.files.folder.glob(".ism*"),
        ]:
            raise Finding(f"in doubt: {left}")
        for log in (run.log for run in self.site.rig.runs if run not in self.site.runs_of_the_release):
            if "Traceback" in log:
                raise Finding(f"a role has crashed: {log[log.find('Traceback') :][:5000]}")

    def close(self):
        self._ended.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def summary(self):
        operator, services = self.operator, self.site.services.values()
        for title, counts in (("faults", self.done), ("remedies", operator.remedies), ("checked", operator.reports)):
            yield f"{title}: " + ", ".join(f"{name}: {count}" for name, count in counts.most_common())
        changes = sum(len(service.application.committed().changes) for service in services)
        yield f"{changes:,} changes; `status` was green too early for at most {operator.stale_seconds:.0f} s"


def soak_project(faults, seed, *, rounds=(), most=30, without=None, say=print):
    """Returns what it has found, or None. `rounds` are the first rounds' events, in place of random ones.

    A burst has up to `most` faults.
    """
    folder = Path(tempfile.mkdtemp(prefix="ismstream-soak-"))
    with Site() as site:
        soak = Soak(site.build(seed, folder), seed, faults, most, say)
        site.callback(soak.close)
        if without:
            switch_off, rounds = OFF[without][0], [OFF[without][1]] * 6
            switch_off()
            site.switch_off(without)
        try:
            soak.begin(upgrades=not without)
            for chosen in rounds:
                soak.round(chosen)
            while soak.done.total() < faults and not without:
                soak.round()
            soak.end()
        except AssertionError as finding:
            say(f"after {soak.done.total()} faults: {finding}\nThe project and its logs are in {site.rig.folder}")
            return str(finding)
        for line in soak.summary():
            say(line)
        say(f"{soak.done.total()} faults, and nothing lost, repeated, reordered, half-committed or falsely reported")
    shutil.rmtree(folder)
    return None
