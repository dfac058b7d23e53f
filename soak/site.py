"""All that the storm falls on: three brokers, three database servers, a small disk and two sets of workers."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ismstream.supervisor.broker import free_port
from soak.shop import END, FIRST_DAY
from tests.file_servers import Place
from tests.proxy import Proxy
from tests.rig import Rig
from tests.scratch import Scratch
from tests.servers import Kafka, LocalKafka, MariaDb, Postgres

BLOCK_ROWS = 100
_COPY = "day integer, seq bigint, note text"
# In place of the product's own protocol, the decider stores its checkpoint after its rows, as Kafka Connect does.
_NO_CHECKPOINT = """
import time
from ismstream.sinks.table.target import TableTarget

claim, commit = TableTarget.claim, TableTarget.commit

def claim_later(self, parcel, epoch, ordered=True):
    if self._xid:
        return claim(self, parcel, epoch, ordered=ordered)
    self._claimed = self.advanced(self.checkpoints_in(self.transaction), parcel, epoch, ordered)
    return self._claimed

def commit_then_note(self):
    is_decider = not self._xid
    commit(self)
    if is_decider:
        time.sleep(0.3)
        with self.database.session() as session:
            self._checkpoints.write(session, self._claimed)

TableTarget.claim, TableTarget.commit = claim_later, commit_then_note

def name(period):
    return "copy"
"""


def _cluster(stack, count):
    brokers, controllers = [Kafka() for _ in range(count)], [f"127.0.0.1:{free_port()}" for _ in range(count)]
    shared = {
        "controller.quorum.voters": ",".join(f"{node}@{address}" for node, address in enumerate(controllers, 1)),
        "offsets.topic.replication.factor": count,
        "min.insync.replicas": count // 2 + 1,
        "replica.lag.time.max.ms": 5000,
        "broker.heartbeat.interval.ms": 1000,
        "broker.session.timeout.ms": 5000,
    }
    for node, (broker, controller) in enumerate(zip(brokers, controllers, strict=True), 1):
        own = {"node.id": node, "listeners": f"PLAINTEXT://{broker.address},CONTROLLER://{controller}"}
        broker.host = LocalKafka(broker.port, shared | own)
        broker.host.broker.cluster_id = brokers[0].host.broker.cluster_id
        broker.host.broker.start()
        stack.callback(broker.host.stop)
    for broker in brokers:
        broker.host.broker.wait()
    return brokers


def small_disk(stack, folder):
    """Returns whether it could mount one, which only root can."""
    if is_root := os.geteuid() == 0:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    return is_root


class Site(ExitStack):
    def start_host(self, _at):
        return self.rig.start()

    def build(self, brokers, without):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ismstream-soak-")))
        self.brokers = _cluster(self, brokers)
        # A killed process loses nothing that it has handed to the operating system.
        self.servers = {
            "the source and state server": self.enter_context(Postgres(fsync="off")),
            "the PostgreSQL target": self.enter_context(Postgres(fsync="off")),
            "the MariaDB target": self.enter_context(MariaDb(innodb_flush_log_at_trx_commit=2)),
        }
        first, second, third = self.servers.values()
        self.source, state, self.postgres, self.mariadb = map(Scratch, (first, first, second, third))
        self.postgres.make_copy(columns=_COPY)
        self.mariadb.make_copy(columns=_COPY)
        self.files = Place.local(folder / "files")
        self.has_disk = small_disk(self, self.files.folder)
        self.proxies = {name: Proxy(server.port) for name, server in self.servers.items()}
        for proxy in self.proxies.values():
            self.callback(proxy.close)

        def through(db):
            proxy = next(self.proxies[name] for name, server in self.servers.items() if server is db.server)
            return {"url": db.url_at(proxy.port), "timeout": "6s"}

        self.rig = rig = Rig(folder / "project")
        rig.configure(kafka={"bootstrap.servers": ",".join(one.address for one in self.brokers)}, state=through(state))
        rig.systems(
            source=through(self.source), target=through(self.postgres), second=through(self.mariadb), files=self.files
        )
        reading = {
            "table": "orders_{yyyyMMdd}",
            "start_date": str(FIRST_DAY),
            "fetch_count": BLOCK_ROWS,
            "interval": "200ms",
        }
        reading |= {"reset": {"when": "end_marker", "field": "note", "value": END}, "guard": without != "guard"}
        sinks = {
            "postgres": {},
            "mariadb": {"system": "second"},
            "file": {"system": "files", "file": "copy.csv", "if_exists": "append"},
        }
        if without == "checkpoint":
            (rig.folder / "no_checkpoint.py").write_text(_NO_CHECKPOINT)
            sinks["postgres"] = {"table_handler": "no_checkpoint:name"}
        rig.service(source=reading, sinks=sinks, topic={"replication": brokers, "partitions": 2})
        self.callback(lambda: [run.kill() for run in rig.runs])
        return self
