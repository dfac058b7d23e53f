"""What vendors' manuals say, as far as it can be checked without their servers."""

import ssl
from types import SimpleNamespace

import ibm_db_dbi
import pytest

from ismstream.config.project import System
from ismstream.databases import engines
from ismstream.databases.pool import Database
from ismstream.databases.schema import Index
from ismstream.databases.writer import Destination, Writer
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.operations.new_project import _integer_key
from tests.databases.test_vendors import DB2, MSSQL, ORACLE, Recorder, rows_of, table_of


def test_oracle_pads_a_char_key_and_reads_a_local_time_with_its_zone():
    recorder, table = Recorder(ORACLE), table_of(ORACLE, k="char(5)", at="timestamp(6) with local time zone")
    Writer(recorder.session, Destination(table, ("k",)), rows_of(k=["a"], at=["x"])).write(["update"])
    assert recorder.sent[0][0] == (
        """update T set "at" = to_timestamp_tz(:1, 'YYYY-MM-DD HH24:MI:SS.FFTZH:TZM') """
        """where "k" = cast(:2 as char(5 char))"""
    )


def test_oracle_finds_a_table_by_its_synonym():
    columns = [("ID", "number", None, None, 0, 22, "N", None, "NO", "NO")]
    table = Recorder(ORACLE, [], [("APP", "ORDERS")], [("AL32UTF8",)], columns).session.table("orders")
    assert table.sql == '"APP"."ORDERS"'
    assert _integer_key(SimpleNamespace(indexes=lambda _: [Index(("ID",), True, True, True)]), table) == "ID"


def test_sql_server_opens_a_transaction_for_a_savepoint():
    (recorder := Recorder(MSSQL)).session.savepoint("s")
    assert recorder.sent[0][0].startswith("if @@trancount = 0 select")


def test_a_sql_server_url_needs_a_driver():
    with pytest.raises(Misconfigured, match="names no ODBC driver"):
        Database("db", System(url="mssql://app@127.0.0.1/shop")).session()


def test_an_error_in_a_fetch_from_db2_has_its_class():
    recorder = Recorder(DB2)
    recorder.session.server.driver_errors = (ibm_db_dbi.Error,)
    recorder.cursor.execute.side_effect = None
    recorder.cursor.fetchone.side_effect = Exception("[IBM][CLI Driver] SQL0911N Why.  SQLSTATE=40001 SQLCODE=-911")
    with pytest.raises(Unavailable):
        recorder.session.rows("select 1")


def test_options_that_reach_the_drivers(monkeypatch):
    monkeypatch.setattr(engines, "create_engine", lambda url, **options: (url.query, options))
    query, options = engines.open_engine(System(url="oracle://a@127.0.0.1/?thick=true").address, 1)
    assert (dict(query), options["thick_mode"]) == ({}, True)
    assert engines.open_engine(System(url="informix://a@127.0.0.1/db").address, 1)[0]["DELIMIDENT"] == "1"


def test_a_certificate_that_only_strict_checks_refuse_is_explained():
    assert "3.13" in strictness(ssl.SSLError("certificate verify failed: Missing Authority Key Identifier"))
    assert not strictness(ssl.SSLError("certificate verify failed: certificate has expired"))


def test_the_guard_is_timed_where_other_primaries_write(direct, scratch):
    source = scratch("mysql8").make_orders(1)
    source.run("install plugin group_replication soname 'group_replication.so'")
    try:
        assert direct(source).source.guard.guarantee.startswith("exact")
        source.run("set global group_replication_single_primary_mode = off")
        assert "one of several primaries" in direct(source).source.guard.guarantee
    finally:
        source.run("uninstall plugin group_replication")
