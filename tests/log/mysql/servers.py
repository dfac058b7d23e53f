"""Helpers for servers of both kinds."""

from contextlib import closing
from copy import copy

from tests.servers import MySql


def is_mariadb(database):
    return not isinstance(database.server, MySql)


def replicate(replica, primary):
    """Both are servers."""
    mysql = f"replication source to source_host = '127.0.0.1', source_port = {primary.port}, source_user = 'root'"
    mariadb = f"master to master_host = '127.0.0.1', master_port = {primary.port}, master_user = 'root'"
    change = f"{mysql}, source_auto_position = 1, get_source_public_key = 1"
    with closing(replica.connect()) as connection:
        connection.cursor().execute(
            f"change {change if isinstance(replica, MySql) else f'{mariadb}, master_use_gtid = slave_pos'}"
        )
        connection.cursor().execute("start replica")


def on(server, database):
    """The database of the same name on another server."""
    other = copy(database)
    other.server = server
    return other


def followed(kind, **settings):
    """A server of its own whose log can be followed, and that is quick to start."""
    quick = {"innodb_flush_log_at_trx_commit": 2, "performance_schema": "OFF", "log_slave_updates": "ON"}
    return kind(**{**quick, **kind.FOLLOWED, **settings})


def take_address(server, former):
    """As when a name or a floating address is moved."""
    former.crash()
    server.crash()
    server.host.command = [*server.host.command, f"--port={former.port}", "--skip-slave-start"]
    server.port = former.port
    server.start()
