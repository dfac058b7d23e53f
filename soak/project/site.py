"""A project with a service for each kind of source, its servers, and two hosts that begin with the first release."""

import logging
import os
import random
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ismstream.model.errors import Unavailable
from soak.project import applications
from soak.project.readers import File, JobFile, Table, Topic
from soak.site import small_disk
from tests.file_servers import Place
from tests.log.mysql.servers import followed
from tests.proxy import Proxy
from tests.release import unpack_release
from tests.rig import Rig, write_yaml
from tests.scratch import Scratch
from tests.servers import Kafka, MariaDb, Postgres, from_conda_forge, until

logging.getLogger("librdkafka").setLevel(logging.CRITICAL)
COLUMNS = "id bigint, version integer, amount integer"
_SMALL_POSTGRES = {"fsync": "off", "shared_buffers": "16MB", "min_wal_size": "32MB"}
_SMALL_MARIADB = {"innodb_log_file_size": "8M", "innodb_buffer_pool_size": "32M", "innodb_use_native_aio": "0"}


@dataclass
class Service:
    name: str
    application: applications.Application
    sinks: dict
    folder: Path
    renamed: str | None = None  # the sink that was renamed last

    def rename(self, old):
        """A second time gives it its name back."""
        self.renamed = old.removesuffix("_renamed") if old.endswith("_renamed") else f"{old}_renamed"
        self.sinks = {self.renamed if name == old else name: sink for name, sink in self.sinks.items()}
        self.save()

    def save(self):
        source = self.application.source
        config = {"kind": "batch"} if "watch" in source else {}
        config["source"] = source if "topic" in source else {"system": self.name, **source}
        config["sinks"] = {name: sink.config for name, sink in self.sinks.items()}
        write_yaml(unfinished := self.folder / "unfinished.yaml", config)
        unfinished.replace(self.folder / "topics" / f"{self.name}.yaml")


class Hosts(Rig):
    tree = None  # of the release that the next command runs

    def launch(self, arguments, environment, output, errors):
        if self.tree is None:
            return super().launch(arguments, environment, output, errors)
        with output.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(self.command(*arguments), cwd=self.tree, env=self.environment, **streams)

    def run(self, *arguments):
        """Returns a command's exit status and its output."""
        with tempfile.NamedTemporaryFile("r") as file:
            process = super().launch(arguments, {}, Path(file.name), Path(file.name))
            try:
                return process.wait(400), file.read()
            finally:
                process.kill()


class Site(ExitStack):
    def build(self, seed, folder):
        self.folder, self.kafka, self.services = folder, self.enter_context(Kafka()), {}
        self.brokers, self._chance = [self.kafka], random.Random(seed)
        kinds = {
            "the PostgreSQL source": lambda: Postgres(from_conda_forge("postgresql-18"), **_SMALL_POSTGRES),
            "the MariaDB source": lambda: followed(MariaDb, server_id=1, **_SMALL_MARIADB),
            "the state server": lambda: Postgres(**_SMALL_POSTGRES),
            "the PostgreSQL target": lambda: Postgres(**_SMALL_POSTGRES),
            "the MariaDB target": lambda: MariaDb(innodb_flush_log_at_trx_commit=2, **_SMALL_MARIADB),
        }
        self.servers = {name: self.enter_context(kind()) for name, kind in kinds.items()}
        self.replica = self.enter_context(followed(MariaDb, server_id=2, **_SMALL_MARIADB))
        self.replica.crash()
        self.proxies = {server: Proxy(server.port) for server in self.servers.values()}
        for proxy in self.proxies.values():
            self.callback(proxy.close)
        postgres, mariadb, state, first, second = self.servers.values()
        self.postgres, self.mariadb, self.files = Scratch(first), Scratch(second), Place.local(folder / "files")
        self.has_disk = small_disk(self, self.files.folder)
        sources = {name: Scratch(postgres) for name in ("serial", "timestamp", "wal")} | {"binlog": Scratch(mariadb)}
        self.rig, inbox = Hosts(folder / "project", self.kafka), Place.local(folder / "inbox")
        self.callback(lambda: [run.kill() for run in self.rig.runs])
        (self.rig.folder / "topics").mkdir()
        self.rig.configure(state=self._through_proxy(Scratch(state)))
        databases = sources | {"postgres": self.postgres, "mariadb": self.mariadb}
        self.rig.systems(
            files=inbox, out=self.files, **{name: self._through_proxy(db) for name, db in databases.items()}
        )
        self._applications = {
            "serial": lambda seed: applications.Orders(seed, sources["serial"]),
            "timestamp": lambda seed: applications.Stamped(seed, sources["timestamp"]),
            "wal": lambda seed: applications.Accounts(seed, sources["wal"]),
            "binlog": lambda seed: applications.Accounts(seed, sources["binlog"]),
            "topic": lambda seed: applications.Events(seed, self.kafka),
            "files": lambda seed: applications.Partner(seed, inbox.folder),
        }
        self.trees, self.runs_of_the_release = [None, None], []
        return self

    def _through_proxy(self, database):
        return {"url": database.url_at(self.proxies[database.server].port), "timeout": "6s"}

    def use_the_release(self):
        self.trees = [unpack_release(self.folder / "release")] * 2

    def start_host(self, at):
        self.rig.tree = self.trees[at]
        run = self.rig.start()
        if self.rig.tree:
            self.runs_of_the_release.append(run)
        return run

    def table(self, system, name, **settings):
        config = {"system": system, "table": name, "new_columns": "add", **settings}
        return Table(config, getattr(self, system))

    def _has_controller(self):
        with suppress(Unavailable):
            return not self.kafka.topics.describe(["none"])

    def add_service(self, name):
        """Only a table that `verify --repair` is tried on has a key, so that a repeated row stays in the others."""
        until(self._has_controller, 120, "the broker to be back")
        application = self._applications[name](self._chance.random())
        self.callback(application.close)
        if application.has_changes:
            tables = [self.table(system, name, create=True) for system in ("postgres", "mariadb")]
        else:
            self.postgres.make_copy(name, COLUMNS)
            if application.can_verify:
                self.mariadb.run(f"create table {name} ({COLUMNS}, primary key (id))")
            else:
                self.mariadb.make_copy(name, COLUMNS)
            tables = [self.table("postgres", name), self.table("mariadb", name)]
            tables[0].is_ordered, tables[1].is_ordered = True, not application.can_verify
            tables[1].config |= {"key": ["id"]} if application.can_verify else {}
        file = {"system": "out", "file": f"{name}.jsonl", "if_exists": "append"}
        topic = {"topic": self.kafka.new_topic(f"out.{name}"), "format": "json"}
        sinks = dict(zip(("postgres", "mariadb"), tables, strict=True))
        sinks["file"] = (JobFile if "watch" in application.source else File)(file, self.files.folder / file["file"])
        sinks["topic"] = Topic(topic, self.kafka.address)
        self.services[name] = service = Service(name, application, sinks, self.rig.folder)
        service.save()
        return service

    def switch_off(self, safeguard):
        """In every Python that the project starts."""
        (self.folder / "sitecustomize.py").write_text(
            f"from soak.project.safeguards import OFF\nOFF[{safeguard!r}][0]()"
        )
        self.rig.environment["PYTHONPATH"] = os.pathsep.join(map(str, (self.folder, Path(__file__).parents[2])))
        self.rig.forks = False
