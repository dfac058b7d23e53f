"""Starts `ismstream` as a fork of a process that has loaded it, since loading takes longer than most commands."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import setproctitle

from ismstream.config.kinds import SOURCES, TARGETS
from ismstream.model.dialects import DIALECTS

_FORKS = multiprocessing.get_context("forkserver")
_OURS = [
    "cli.main", "cli.progress", "console.server", "operations.check.project", "operations.job_wait",
    "operations.verify.verifier", "processors.role", "sinks.role", "supervisor.producer_role",
    *(f"databases.{dialect.writer.partition(':')[0]}" for dialect in DIALECTS.values()),
]  # fmt: skip
_SOURCES_AND_TARGETS = [path.partition(":")[0] for kinds in (SOURCES, TARGETS) for path in kinds.built_in.values()]
_LIBRARIES = [
    "alembic.command", "alembic.config", "faust.assignor", "faust.tables.sets", "faust.worker", "numpy.ma", "paramiko",
    "sqlalchemy.dialects.mysql",
]  # fmt: skip
_FORKS.set_forkserver_preload(
    ["tests.launcher", *(f"ismstream.{name}" for name in _OURS), *_SOURCES_AND_TARGETS, *_LIBRARIES]
)


def _main(arguments, environment, output, errors):
    from ismstream.cli.main import main
    from ismstream.model import faults

    setproctitle.getproctitle()  # It finds its room by the first environment.
    for descriptor, file in ((1, output), (2, errors)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    faults.FOLDER = Path(environment["ISMSTREAM_FAULTS"])
    sys.argv = ["ismstream", *arguments]
    main()


class Forked:
    """What the tests use of subprocess.Popen."""

    def __init__(self, arguments, environment, output, errors):
        self._process = _FORKS.Process(target=_main, args=[arguments, environment, output, errors])
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"it has not ended in {timeout} s"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
