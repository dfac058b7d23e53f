"""Backs servers up, restores them, and replaces a source by its standby."""

import shutil
import signal
import subprocess
import uuid
from contextlib import closing, suppress

import psycopg

from ismstream.supervisor.broker import free_port
from soak.storm import family, freeze
from tests.servers import until


def _copy(source, destination):
    subprocess.run(["cp", "--archive", source, destination], check=True)


def _run(server, *statements):
    with closing(server.connect()) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def back_up(server):
    """A snapshot of the disk, with the transactions that are prepared at that moment."""
    thaw, backup = freeze(family(server.host.process.pid)), server.host.folder / uuid.uuid4().hex
    try:
        _copy(server.host.folder / "data", backup)
    finally:
        thaw()
    return backup


def restore(server, backup):
    """Uses the backup up, and returns the data that it has replaced, as another."""
    server.crash()
    replaced = (data := server.host.folder / "data").rename(server.host.folder / uuid.uuid4().hex)
    backup.rename(data)
    server.start()
    return replaced


def promote_postgresql(server):
    """The standby gets all WAL that was written, as with synchronous replication. Writers go on to the last moment."""
    host, port, programs = server.host, free_port(), server.host.command[0].parent
    link = f"--dbname=host=127.0.0.1 port={server.port} user=postgres dbname=postgres"
    host.set_up(programs / "pg_basebackup", link, "-RCS", "standby", "-D", "standby", "-c", "fast", "--no-sync")
    options = [f"--port={port}", "--hot_standby_feedback=on", "--sync_replication_slots=on"]
    standby = host.run(programs / "postgres", "-D", "standby", *host.command[3:], *options)

    def ask(query):
        with suppress(psycopg.OperationalError), psycopg.connect(f"host=127.0.0.1 port={port} user=postgres") as link:
            return link.execute(query).fetchall()
        return None

    def has_the_slot():
        _run(server, "select pg_log_standby_snapshot()", "select pg_sleep(0.2)")
        return ask("select 1 from pg_replication_slots where synced and not temporary")

    try:
        until(has_the_slot, 120)
        server.crash()
        until(lambda: ask("select 1 where not exists (select from pg_stat_wal_receiver where status = 'streaming')"))
        for segment in (host.folder / "data/pg_wal").glob("0" * 4 + "?" * 20):
            _copy(segment, whole := host.folder / "segment")
            whole.replace(host.folder / "standby/pg_wal" / segment.name)
        assert ask("select pg_promote()") == [(True,)]
    finally:
        standby.send_signal(signal.SIGINT)
        standby.wait()
    shutil.rmtree(restore(server, host.folder / "standby"))


def promote_mariadb(server, replica, application):
    """The replica has all that was committed, as with semi-synchronous replication. They change places."""
    replica.start()
    primary = f"master_host = '127.0.0.1', master_port = {server.port}, master_user = 'root'"
    _run(replica, "set global gtid_slave_pos = @@gtid_binlog_pos")
    _run(replica, f"change master to {primary}, master_use_gtid = slave_pos", "start replica")
    application.hold()
    until(lambda: _run(replica, "select @@gtid_binlog_pos") == _run(server, "select @@gtid_binlog_pos"), 120)
    _run(replica, "stop replica", "reset replica all")
    replica.crash()
    server.crash()
    server.host, replica.host = replica.host, server.host
    for one in (server, replica):
        one.host.command = [*one.host.command, f"--port={one.port}"]
    server.start()
    application.release()
