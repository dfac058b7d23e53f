"""A project in a folder, and the real `ismstream` processes that run it."""

import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from ismstream.config.loader import load_project
from ismstream.operations.control import Operator
from ismstream.operations.status import project_status
from ismstream.state.store import State
from ismstream.supervisor.broker import free_port
from tests.launcher import Forked
from tests.servers import is_alive, unless_quick, until

TOKEN, READ_TOKEN = "the-token-that-writes", "the-token-that-reads"


def write_yaml(path, content):
    text = io.StringIO()
    YAML().dump(content, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that is just starting would end on an empty file.
    (whole := path.with_name(f".{uuid.uuid4().hex}")).write_text(text.getvalue(), encoding="utf-8")
    whole.replace(path)


class Run:
    def __init__(self, rig, arguments, environment):
        self.log_file = rig.folder / f"run{len(rig.runs)}.log"
        self.process = rig.launch(arguments, environment, self.log_file, self.log_file)

    @property
    def log(self):
        return self.log_file.read_text()

    def children(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def child(self, role):
        """The process of a role, or of the broker as `kafka.Kafka`."""

        def find():
            with suppress(psutil.NoSuchProcess):
                return next(
                    (child for child in self.children() if {role, f"ismstream {role}"} & set(child.cmdline())), None
                )

        return until(find, what=f"the {role}")

    def logged(self, text, seconds=60):
        until(lambda: text in self.log, seconds, f"{text!r} in the log")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        """kill -9 of the supervisor alone, which must take all the others with it."""
        children = self.children() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(is_alive, children)), 10, "the orphans to end")


class Rig:
    def __init__(self, folder, kafka=None):
        self.folder = folder
        self.faults = folder / "faults"
        self.faults.mkdir(parents=True)
        self.prefix = f"p{uuid.uuid4().hex[:8]}"
        cluster = {"bootstrap.servers": kafka.address} if kafka else "local"
        self.settings = {"kafka": cluster, "prefix": self.prefix, "systems": {}, "console": False}
        self.environment = {**os.environ, "ISMSTREAM_FAULTS": str(self.faults)}
        self.runs = []
        self.forks = True  # Else each command is a new Python, as a user's is.
        self._read, self._state = None, None

    def configure(self, **settings):
        self.settings |= settings
        write_yaml(self.folder / "ismstream.yaml", self.settings)

    def systems(self, **systems):
        """Each is a scratch database, a place for files, a URL or a map."""
        given = {name: getattr(one, "url", None) or getattr(one, "system", one) for name, one in systems.items()}
        self.configure(systems=self.settings["systems"] | given)

    def service(self, name="orders", source=None, sinks=None, **sections):
        """By default, `orders` in the system `source` goes to `copy` in the system `target`."""
        given = source or {}
        table = {} if "query" in given or "table_handler" in given else {"table": "orders"}
        source = {"system": "source", **table, "serial": "seq", "interval": "50ms", **given}

        def complete(options):
            others = {"table_handler", "statement", "statement_handler", "file", "file_handler"}
            table = {} if others & set(options) else {"table": "copy"}
            return options if {"topic", "target"} & set(options) else {"system": "target", **table, **options}

        sinks = {sink: complete(options) for sink, options in (sinks or {"copy": {}}).items()}
        write_yaml(self.folder / "topics" / f"{name}.yaml", {"source": source, "sinks": sinks, **sections})

    def log_service(self, name="orders", source=None, sinks=None, **sections):
        """By default, every table of the system `source` is mirrored in the system `target`."""
        sinks = sinks or {"copy": {"create": True, "new_columns": "add"}}
        sinks = {sink: own if "topic" in own else {"system": "target", **own} for sink, own in sinks.items()}
        source = {"system": "source", "follow": "log", **(source or {})}
        write_yaml(self.folder / "topics" / f"{name}.yaml", {"source": source, "sinks": sinks, **sections})

    def timestamp_service(self, name="orders", source=None, **sections):
        """By default, `t` in the system `source` is followed by `at`, and mirrored."""
        table = {} if "query" in (source or {}) else {"table": "t"}
        self.log_service(name, {"follow": "timestamp", "timestamp": "at", **table, **(source or {})}, **sections)

    def topic_service(self, topic, name="orders", source=None, sinks=None, **sections):
        """By default, a topic's records go to a new table `copy` in the system `target`."""
        sinks = sinks or {"copy": {"table": "copy", "create": True}}
        sinks = {sink: own if "topic" in own else {"system": "target", **own} for sink, own in sinks.items()}
        source = {"topic": topic, **(source or {})}
        write_yaml(self.folder / "topics" / f"{name}.yaml", {"source": source, "sinks": sinks, **sections})

    @property
    def project(self):
        """Read again only when a file has changed, since tests ask many times a second."""
        texts = {file: file.read_bytes() for file in (self.folder / "ismstream.yaml", *self.folder.glob("topics/*"))}
        if self._read is None or self._read[0] != texts:
            self._read = (texts, load_project(self.folder))
        return self._read[1]

    def command(self, *arguments):
        return [sys.executable, "-m", "ismstream", "-C", str(self.folder), *map(str, arguments)]

    def launch(self, arguments, environment, output, errors):
        unless_quick()
        environment = self.environment | environment
        with output.open("wb") as out, errors.open("ab") as err:
            if self.forks:
                return Forked(self.command(*arguments)[3:], environment, output, errors)
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out if errors == output else err}
            return subprocess.Popen(self.command(*arguments), env=environment, **streams)

    def cli(self, *arguments, status=0):
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "output"), Path(folder, "errors")
            process = self.launch(arguments, {}, *files)
            try:
                process.wait(200)
            finally:
                process.kill()
            output, errors = (file.read_text() for file in files)
        assert process.returncode == status, output + errors
        assert "Traceback" not in errors, errors
        return output + errors

    def open_console(self, **settings):
        """Returns its URL."""
        port = free_port()
        self.configure(console={"listen": f"127.0.0.1:{port}", "token": TOKEN, "read_token": READ_TOKEN, **settings})
        return f"http://127.0.0.1:{port}"

    def operate(self, act, name="orders"):
        project = self.project
        with State(project.settings) as state:
            return act(Operator(project, state, name, "a test"))

    def deliver(self, status=0):
        return self.cli("run", "--until-idle", status=status)

    def start(self, *arguments, command="run", **environment):
        self.runs.append(Run(self, [command, *arguments], environment))
        return self.runs[-1]

    def status(self, name="orders"):
        project = self.project
        if self._state is None or self._state[0] is not project:
            self._state = (project, State(project.settings))
        with self._state[1] as state:  # It keeps its compiled statements, and no connection.
            return next(asdict(service) for service in project_status(project, state) if service.name == name)

    def reaches(self, state, name="orders", seconds=60):
        return until(lambda: (now := self.status(name))["state"] == state and now, seconds, f"{name} to be {state}")

    def applied(self, serial, name="orders", seconds=90):
        until(lambda: self.status(name)["serial"] == serial, seconds, f"{name} to reach serial {serial}")

    def back_up(self):
        """Copies the state database. Returns what restores it."""
        shutil.copytree(home := self.folder / ".ismstream", saved := self.folder / "saved")
        return lambda: (shutil.rmtree(home), shutil.copytree(saved, home))

    def arm(self, point, action="kill"):
        (self.faults / f"{point}.fired").unlink(missing_ok=True)
        self._place(str(point), action)

    def fired(self, point):
        """Waits for a point to fire, and returns the process id."""
        file = self.faults / f"{point}.fired"
        return int(until(lambda: file.exists() and file.read_text(), what=f"{point} to fire"))

    def set_clock(self, moment):
        self._place("clock", moment)

    def _place(self, name, text):
        (self.faults / "new").write_text(text)
        (self.faults / "new").replace(self.faults / name)

    def close(self):
        for run in self.runs:
            run.kill()
            print(f"--- {run.log_file.name}\n{run.log}")
        assert not any("Traceback" in run.log for run in self.runs)


class Writer:
    """Adds orders to a source for as long as it is entered."""

    def __init__(self, source, rows=10, pause=0.03):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._write, args=[source, rows, pause])

    def _write(self, source, rows, pause):
        while not self._stop.wait(pause):
            source.add_orders(rows)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
