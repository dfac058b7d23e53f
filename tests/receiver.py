"""The partner's side of a file sink, and a sink process that dies at a fault point."""

import csv
import io
import os
import re
import signal
import threading
import traceback
from contextlib import suppress

from ismstream.model import faults
from ismstream.model.errors import Superseded


def rows_in(data):
    header, *lines = csv.reader(io.StringIO(data.decode(), newline=""))
    assert header == ["seq", "region", "amount", "qty"]
    return [(int(seq), region or None, float(amount), int(qty)) for seq, region, amount, qty in lines]


def filed(place):
    """The rows of all files, in the order of the numbers in their names. A temporary file is an error."""
    files = place.files()
    assert not [name for name in files if "ismstream" in name]
    names = sorted(files, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return [row for name in names for row in rows_in(files[name])]


def take_away(place):
    """As a receiver does: reads each file under a final name, and deletes it."""
    rows = []
    for name in (name for name in place.names() if not name.startswith(".")):
        rows += rows_in((place.folder / name).read_bytes())
        (place.folder / name).unlink()
    return rows


class Watcher(threading.Thread):
    """Keeps looking, and notes the number of rows of each file that it sees under a final name."""

    def __init__(self, *places):
        super().__init__(daemon=True)
        self.places, self.seen, self.stop = places, set(), threading.Event()
        self.start()

    def run(self):
        while not self.stop.wait(0.02):
            for file in (file for place in self.places for file in place.folder.glob("[!.]*")):
                self.seen.add(file.read_bytes().count(b"\n") - 1)

    def close(self):
        self.stop.set()
        self.join()


def copy_until_killed(run, point, action="kill", while_frozen=None):
    """`Direct.copy` in a process of its own. Returns whether SIGKILL ended it at the point."""
    run.drain()
    run.close()  # Connections are not to be shared with the child.
    run.rig.arm(point, action)
    if (child := os.fork()) == 0:
        try:
            faults.FOLDER = run.rig.faults
            with suppress(*[Superseded] * bool(while_frozen)):
                run.apply()  # A poll here would move the position without the parent's knowing.
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    if while_frozen:
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        try:
            while_frozen()
        finally:
            os.kill(child, signal.SIGCONT)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (run.rig.faults / point).unlink(missing_ok=True)
    assert status in (0, -signal.SIGKILL)
    return bool(status)
