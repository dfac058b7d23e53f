"""Tables and columns of any legal name."""

import pytest

from ismstream.model.errors import Misconfigured
from tests.conftest import DIALECTS

CREATE = {"copy": {"create": True}}


@pytest.mark.parametrize("into", DIALECTS)
@pytest.mark.parametrize("table", ["Order", "a b%s?`x", '"a.b"'])
def test_any_legal_name_is_copied(direct, scratch, db, into, table):
    def quoted(dialect, name):
        sign = "`" if dialect == "mysql" else '"'
        return sign + name.replace(sign, sign * 2) + sign

    target, names, bare = scratch(into), ["select", 'q"`%s :x ?', "수량", "#DATE#"], table.strip('"')
    columns = ", ".join(f"{quoted(db.dialect, name)} integer" for name in names)
    db.run(
        f"create table {quoted(db.dialect, bare)} ({columns})",
        f"insert into {quoted(db.dialect, bare)} values (1, 2, 3, 4)",
    )
    sinks = {
        name: {"table": table, "create": True, "operation": name, "key": names[1]} for name in ("insert", "upsert")
    }
    direct(db, target, source={"table": table, "serial": "SELECT"}, sinks=sinks).copy()
    listing = ", ".join(quoted(into, name) for name in names)
    assert target.run(f"select {listing} from {quoted(into, bare)}") == [(1, 2, 3, 4)]


def test_another_letter_case_is_taken_only_where_it_leaves_no_doubt(direct, scratch):
    source, target = scratch("postgresql"), scratch("postgresql")
    source.run("create schema shop", 'create table shop."Orders" ("Seq" int)', 'insert into shop."Orders" values (1)')
    target.run('create table "COPY" ("SEQ" int, twice int generated always as ("SEQ" * 2) stored)')
    direct(source, target, source={"table": "SHOP.orders"}).copy()
    assert target.run('select * from "COPY"') == [(1, 2)]
    source.run('create table shop."ORDERS" ("Seq" int)')
    with pytest.raises(Misconfigured, match="could mean"):
        direct(source, target, source={"table": "shop.orders"}).poll()
