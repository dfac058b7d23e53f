"""The faults. Each returns what undoes it, or None if the product has to."""

import signal
import time
from contextlib import suppress

import psutil

from ismstream.model.faults import Point

_POINTS = [
    *(Point.BEFORE_LEDGER, Point.AFTER_LEDGER, Point.AFTER_PUBLISH, Point.MAPPED, Point.ROUTED, Point.DECIDER_STAGED),
    *(Point.BRANCH_PREPARED, Point.BEFORE_DECISION, Point.DECIDED, Point.BRANCH_COMMITTED, Point.BEFORE_OFFSET),
    *(Point.FILE_STAGED, Point.FILE_DECIDED, Point.FILE_APPENDING, Point.FILE_APPENDED, Point.FILE_PUBLISHED),
]


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def freeze(processes):
    _signal(processes, signal.SIGSTOP)
    return lambda: _signal(processes, signal.SIGCONT)


def family(pid):
    first = psutil.Process(pid)
    first.suspend()  # So that it has no further children.
    return [first, *first.children(recursive=True)]


class Storm:
    def __init__(self, site, chance):
        self.site, self.chance = site, chance
        self.runs = [site.start_host(0), site.start_host(1)]
        self.busy = set()  # what has a fault that is not yet undone
        self.weights = {
            self.kill_a_role: 12,
            self.freeze_a_role: 10,
            self.kill_a_set_of_workers: 2,
            self.freeze_a_set_of_workers: 4,
            self.kill_a_broker: 2,
            self.freeze_a_broker: 5,
            self.kill_a_database: 6,
            self.freeze_a_database: 12,
            self.cut_connections: 30,
            self.stall_connections: 10,
            self.fill_the_disk: 7 * site.has_disk,
        }

    def _take(self, choices):
        """Raises IndexError if all are taken."""
        self.busy.add(chosen := self.chance.choice([one for one in choices if one not in self.busy]))
        return chosen

    def _role(self):
        name = f"ismstream {self.chance.choice(['producer', 'processor', 'sink'])}"
        with suppress(psutil.NoSuchProcess):
            return [next(child for child in self.chance.choice(self.runs).children() if name in child.cmdline())]
        raise IndexError

    def stop_at_a_named_point(self):
        """While rows flow, this hits the moments of a commit that a random one would seldom find."""
        point, action, rig = self.chance.choice(_POINTS), self.chance.choice(["kill", "stop"]), self.site.rig
        rig.arm(point, action)
        fired, deadline = rig.faults / f"{point}.fired", time.monotonic() + 3
        while not (fired.exists() and fired.read_text()):
            time.sleep(0.01)
            with suppress(FileNotFoundError):
                if time.monotonic() > deadline:
                    (rig.faults / point).unlink()
                    raise IndexError
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(fired.read_text()))
            return lambda: _signal([process], signal.SIGCONT)
        return None

    def kill_a_role(self):
        _signal(self._role(), signal.SIGKILL)

    def freeze_a_role(self):
        return freeze(self._role())

    def kill_a_set_of_workers(self):
        self.runs[at := self._take(range(2))].kill()
        return lambda: self.runs.__setitem__(at, self.site.start_host(at))

    def freeze_a_set_of_workers(self):
        return freeze(family(self.runs[self._take(range(2))].process.pid))

    def kill_a_broker(self):
        (broker := self._take(self.site.brokers)).crash()
        return broker.host.broker.start

    def freeze_a_broker(self):
        return freeze([psutil.Process(self._take(self.site.brokers).host.broker.process.pid)])

    def kill_a_database(self):
        (server := self._take(self.site.servers.values())).crash()
        return server.start

    def freeze_a_database(self):
        return freeze(family(self._take(self.site.servers.values()).host.process.pid))

    def cut_connections(self):
        self.chance.choice(list(self.site.proxies.values())).cut()

    def stall_connections(self):
        (proxy := self._take(self.site.proxies.values())).flowing.clear()
        return proxy.flowing.set

    def fill_the_disk(self):
        ballast = self._take([self.site.files.folder / "ballast"])
        with suppress(OSError), ballast.open("wb", 0) as file:
            while file.write(bytes(2**20)):
                pass
        return ballast.unlink

    def burst(self, limit, most=14):
        """Up to `limit` faults that overlap, and are then undone in any order. Returns their names."""
        names, undoings, wanted = [], [], min(limit, self.chance.randint(1, max(1, most)))
        fault = self.stop_at_a_named_point if self.chance.random() < 0.8 else None
        while len(names) < wanted:
            fault = fault or self.chance.choices(list(self.weights), self.weights.values())[0]
            with suppress(IndexError, StopIteration, psutil.NoSuchProcess):  # An old release may have ended.
                undoings.append(fault())
                names.append(fault.__name__.replace("_", " "))
                time.sleep(self.chance.uniform(0, 0.5))
            fault = None
        # Sometimes for longer than a lease and a group's session, so that the other workers take over.
        time.sleep(self.chance.choice([0, 0, 0, 1, 13]))
        self.chance.shuffle(undoings)
        for undo in filter(None, undoings):
            undo()
        self.busy.clear()
        for broker in self.site.brokers:  # One that wakes to find its place taken ends itself.
            broker.host.broker.keep_alive()
        return names
