"""The example project that docker-compose runs, on the tests' servers."""

import shutil
from pathlib import Path

from tests.log.follower import drop_slots

ROOT = Path(__file__).parents[2]


def test_the_services_in_topics_run(rig, scratch):
    shop, warehouse, ledger = scratch("postgresql"), scratch("postgresql"), scratch("mysql")
    shop.run((ROOT / "examples/shop.sql").read_text().partition("create database")[0])
    shutil.copytree(ROOT / "topics", rig.folder / "topics")
    rig.systems(shop=shop, warehouse=warehouse, ledger=ledger)
    rig.cli("check")
    rig.deliver()
    assert (warehouse.count("orders"), warehouse.count("customer_orders")) == (10000, 10000)
    assert (warehouse.count("shop.orders"), warehouse.count("shop.customers")) == (10000, 100)
    drop_slots(shop)
    assert ledger.run("select sum(total) from eu_orders") == shop.run(
        "select sum(amount * qty) from orders where region = 'eu'"
    )
