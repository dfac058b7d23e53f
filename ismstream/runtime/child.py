"""The supervisor's handle on one role's process."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress

from ismstream.roles import Orders
from ismstream.tether import tethered

log = logging.getLogger("ismstream")
_FROZEN_SECONDS = 25
_STOP_SECONDS = 5
_HEALTHY_SECONDS = 10  # A process that ends sooner is restarted after a growing pause.


class Child:
    def __init__(self, role: str) -> None:
        self.role = role
        self._process: subprocess.Popen[bytes] | None = None
        self._pulse = -1
        self._orders: Orders | None = None
        self._started = self._heard = self._not_before = self._pause = 0.0

    def start(self) -> None:
        self._pulse, beat = os.pipe()
        os.set_blocking(self._pulse, False)
        command = tethered(sys.executable, "-P", "-m", "ismstream.runtime.worker", self.role, str(beat))
        # In a session of its own, so that Ctrl-C reaches the supervisor alone and it can drain.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[beat], start_new_session=True)
        os.close(beat)
        self._started = self._heard = time.monotonic()
        self._orders = None
        log.info("started the %s (process %d)", self.role, self._process.pid)

    def keep_alive(self, orders: Orders) -> None:
        if self._orders not in (None, orders):
            self.stop()
        now = time.monotonic()
        if self._process is not None:
            with suppress(BlockingIOError):
                self._heard = now if os.read(self._pulse, 4096) else self._heard
            if now > self._heard + _FROZEN_SECONDS:
                # It may hold a SQLite file's lock, which no server takes away.
                log.warning("the %s has been frozen for %d s; ending it", self.role, _FROZEN_SECONDS)
                self._process.kill()
            if self._process.poll() is not None:
                log.warning("the %s has ended with status %d; restarting it", self.role, self._process.returncode)
                self._not_before = now + (0 if now > self._started + _HEALTHY_SECONDS else self._pause)
                self._pause = 0 if now > self._started + _HEALTHY_SECONDS else min(3.0, self._pause + 0.25)
                self.stop()
        if self._process is None and now >= self._not_before:
            self.start()
        if self._process is not None and self._orders is None:
            self._orders = orders
            threading.Thread(target=_hand_over, args=[self._process, orders], daemon=True).start()

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def stop(self) -> None:
        """Ending a worker is safe at any moment, so one that lingers is killed."""
        if self._process is None:
            return
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        os.close(self._pulse)
        self._process, self._orders = None, None


def _hand_over(process: subprocess.Popen[bytes], orders: Orders) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        pipe.write(pickle.dumps(orders))
