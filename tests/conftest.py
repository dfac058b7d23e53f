import gc
import logging
import os
import subprocess
import uuid
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from functools import cache

import pymysql
import pytest
from hypothesis import HealthCheck, settings

from ismstream.model.clock import wall_clock
from tests.connect import Connect
from tests.direct import Direct
from tests.file_servers import OpenSsh, Place, Pyftpdlib, SeaweedFs, Vsftpd
from tests.gpg import Gpg
from tests.proxy import Proxy
from tests.registry import Registry
from tests.rig import Rig
from tests.scratch import Scratch
from tests.servers import LEFT_OUT, QUICK, Kafka, MariaDb, MySql, PgBouncer, Postgres, from_conda_forge

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("librdkafka").setLevel(logging.CRITICAL)

gc.set_threshold(50_000)

DIALECTS = ("postgresql", "mysql", "sqlite")
# What `scratch` makes, and the fixture of its server. Plain `mysql` is MariaDB, and `postgresql` is Debian's.
SERVERS = {
    "postgresql": "postgres", "mysql": "mariadb", "postgresql18": "postgres18", "mysql8": "mysql8",
    "pgbouncer": "pgbouncer",
}  # fmt: skip


# A killed process loses nothing that it has handed to the operating system. Autovacuum would never rest
# among so many new databases.
_QUICK_POSTGRES = {"fsync": "off", "autovacuum": "off"}
_SHARED_KAFKA = pytest.StashKey[Kafka]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Pass over each test that would start a server or a command.")


def pytest_configure(config):
    if config.getoption("quick"):
        os.environ[QUICK] = "1"


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """The workers share one Kafka. Each has its own databases, since the guards look at all of a server's sessions."""
    config = node.config
    if not config.getoption("quick"):
        if _SHARED_KAFKA not in config.stash:
            config.stash[_SHARED_KAFKA] = server = Kafka().__enter__()
            config.add_cleanup(server.host.stop)
        node.workerinput["kafka"] = config.stash[_SHARED_KAFKA].port


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_soak.py")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all the libraries and tests.


def pytest_sessionfinish():
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    suites = defaultdict(set)
    for report in terminalreporter.stats.get("skipped", ()):
        if server := report.longrepr[2].partition(LEFT_OUT)[2]:
            suites[server].add(report.fspath)
    for server, files in sorted(suites.items()):
        terminalreporter.write_line(f"Left out for want of micromamba, on {server}: {', '.join(sorted(files))}")


@pytest.fixture(scope="session", autouse=True)
def _shared_tls_context():
    """Given no TLS option, PyMySQL would read the host's certificates again for each connection."""
    make = pymysql.Connection._create_ssl_ctx
    shared = make(None, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pymysql.Connection, "_create_ssl_ctx", lambda own, given: make(own, given) if given else shared)
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres(**_QUICK_POSTGRES, timezone="America/New_York") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    # As lenient as a server can be, since exactness must not depend on its mode.
    lenient = {"sql_mode": "", "default_time_zone": "+09:00"}
    locks = {"performance_schema": "ON", "performance_schema_instrument": "wait/lock/metadata/sql/mdl=ON"}
    with MariaDb(innodb_flush_log_at_trx_commit=2, **lenient, **locks, **MariaDb.FOLLOWED) as server:
        yield server


@pytest.fixture(scope="session")
def postgres18():
    with Postgres(from_conda_forge("postgresql-18"), **_QUICK_POSTGRES, timezone="Asia/Kolkata") as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def mysql8():
    unsynced = {"innodb_flush_log_at_trx_commit": 2, "sync_binlog": 0, "innodb_flush_method": "nosync"}
    with MySql(tls_version="", sql_mode="", default_time_zone="+09:00", **unsynced, **MySql.FOLLOWED) as server:
        yield server


@pytest.fixture(scope="session")
def registry():
    with Registry() as server:
        yield server


@pytest.fixture(scope="session")
def kafka(request):
    shared = getattr(request.config, "workerinput", {}).get("kafka")
    with nullcontext(Kafka(shared)) if shared else Kafka() as server:
        yield server


@pytest.fixture(scope="module")
def connect(kafka):
    with Connect(kafka) as server:
        yield server


@pytest.fixture(scope="session")
def file_server():
    """Starts a kind of server with some settings, once."""
    kinds = {"pyftpdlib": Pyftpdlib, "vsftpd": Vsftpd, "openssh": OpenSsh, "s3": SeaweedFs}
    with ExitStack() as stack:
        yield cache(lambda kind, **settings: stack.enter_context(kinds[kind](**settings)))


@pytest.fixture
def place(file_server, tmp_path):
    """Makes an empty directory, on this host or on a kind of server."""

    def make(kind="local", **settings):
        if kind == "local":
            return Place.local(tmp_path / f"d{uuid.uuid4().hex[:8]}")
        return file_server(kind, **settings).place()

    return make


@pytest.fixture(scope="session")
def gpg():
    with Gpg() as made:
        yield made


@pytest.fixture
def small_disk():
    """Puts a place on a file system of 1 MB."""
    if os.geteuid():
        pytest.skip("only root can mount one")
    with ExitStack() as stack:

        def mount(where):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", where.folder], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", where.folder], check=True)
            return where

        yield mount


@pytest.fixture(autouse=True)
def _scratches():
    """Drops a test's databases. It is autouse so that it ends last, after the processes that use them."""
    made = []
    yield made
    for one in made:
        one.drop()


@pytest.fixture
def scratch(request, tmp_path, _scratches):
    """Makes an empty database of a dialect. `plain` is PostgreSQL behind a driver that has no code of its own."""

    def make(dialect="sqlite"):
        fixture = None if dialect == "sqlite" else SERVERS["postgresql" if dialect == "plain" else dialect]
        _scratches.append(made := Scratch(fixture and request.getfixturevalue(fixture), tmp_path))
        return made.on_plain_path() if dialect == "plain" else made

    return make


@pytest.fixture(params=[*SERVERS, "sqlite"])
def db(request, scratch):
    return scratch(request.param)


@pytest.fixture(params=SERVERS)
def server_db(request, scratch):
    return scratch(request.param)


@pytest.fixture
def rig(tmp_path, kafka):
    made = Rig(tmp_path / "project", kafka)
    yield made
    made.close()


@pytest.fixture
def local_rig(tmp_path):
    """A project with `kafka: local`, which is also the one for tests that start nothing."""
    made = Rig(tmp_path / "project")
    yield made
    made.close()


@pytest.fixture
def proxy():
    made = []

    def make(server):
        made.append(Proxy(server.port))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture
def direct(tmp_path):
    """Makes a project of one service, to be driven step by step. Options are those of `Rig.service`."""
    made = []

    def make(origin, target=None, clock=wall_clock, systems=None, modules=None, kafka=None, settings=None, **service):
        rig = Rig(tmp_path / f"direct{len(made)}-{uuid.uuid4().hex[:6]}", kafka)
        rig.configure(**(settings or {}))
        rig.systems(source=origin, target=target or "sqlite:///unused.db", **(systems or {}))
        rig.service(**service)
        for name, code in (modules or {}).items():
            (rig.folder / f"{name}.py").write_text(code)
        made.append(Direct(rig, clock))
        return made[-1]

    yield make
    for one in made:
        one.close()
