import json

import pytest

from ismstream.config.loader import load_project
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import read_connectors, read_offsets
from ismstream.operations.connect.conversion import convert
from ismstream.operations.connect.output import write_project

SOURCE = {
    "connector.class": "io.confluent.connect.jdbc.JdbcSourceConnector",
    "connection.url": "jdbc:postgresql://db1:5432/shop?sslmode=require&password=s3cret&ApplicationName=x",
    "connection.user": "app",
    "mode": "incrementing",
    "incrementing.column.name": "seq",
    "table.whitelist": "orders, sales.refunds",
    "topic.prefix": "shop-",
    "batch.max.rows": 5000,
    "tasks.max": 2,
    "db.timezone": "Asia/Seoul",
}
SINK = """\ufeff# The ledger
name = ledger
connector.class=io.confluent.connect.jdbc.JdbcSinkConnector
connection.url: jdbc:mysql://db2/ledger
connection.password=s3cret
topics=shop-orders,\\
    other
insert.mode=UPSERT
pk.mode=record_value
pk.fields=seq
auto.create=true
fields.whitelist=amount
errors.tolerance=all
transforms=strip,mask
transforms.strip.type=org.apache.kafka.connect.transforms.RegexRouter
transforms.strip.regex=shop-(.*)
transforms.strip.replacement=$1_copy
transforms.mask.type=org.apache.kafka.connect.transforms.MaskField$Value
transforms.mask.fields=card
""".replace("\n", "\r\n")


def converted(folder, source, sink=None, offset=None):
    (folder / "source.json").write_text(json.dumps({"name": "shop", "config": source}))
    (folder / "sink.properties").write_text(sink or "")
    connectors = [
        one for file in ("source.json", "sink.properties")[: 1 + bool(sink)] for one in read_connectors(folder / file)
    ]
    return "\n".join(write_project(folder, convert(connectors, read_offsets(offset)), dry_run=False))


def test_tables_sinks_and_offsets_are_carried_over_and_the_rest_is_listed(tmp_path, monkeypatch):
    (tmp_path / "ismstream.yaml").write_text("# mine\nsystems:\n  shop: sqlite:///other.db\n")
    offsets = {
        "offsets": [{"partition": {"protocol": "1", "table": "shop.public.orders"}, "offset": {"incrementing": 42}}]
    }
    (tmp_path / "offsets.json").write_text(json.dumps(offsets))
    report = converted(tmp_path, SOURCE, SINK, str(tmp_path / "offsets.json"))
    for note in (
        "the transform mask (MaskField$Value)",
        "db.timezone",
        "applicationname",
        "no offset for sales.refunds",
    ):
        assert note in report
    written = "".join(file.read_text() for file in tmp_path.rglob("*.yaml"))
    assert "s3cret" not in report + written and "tasks.max" not in report and "# mine" in written
    for variable in ("SHOP_2_PASSWORD", "LEDGER_PASSWORD"):
        assert variable in report
        monkeypatch.setenv(variable, "x")
    project = load_project(tmp_path)
    orders, refunds = project.services["orders"], project.services["refunds"]
    assert (
        str(project.settings.database("shop_2").address) == "postgresql+psycopg://app:***@db1:5432/shop?sslmode=require"
    )
    assert (orders.source.start_after, orders.sizes_blocks, orders.source.interval) == (42, True, 5)
    sink = orders.sinks["ledger"]
    assert (sink.table, sink.operation.name, sink.key, sink.create) == ("orders_copy", "upsert", ("seq",), True)
    assert (sink.columns, orders.commit.rollback) == ({"seq": "seq", "amount": "amount"}, "failed_rows")
    assert (refunds.source.start_after, refunds.sinks["records"].topic) == (0, "shop-refunds")
    with pytest.raises(WrongCall, match="exists already"):
        converted(tmp_path, SOURCE, SINK)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "timestamp"}, "not converted.*follow: timestamp"),
        ({"table.whitelist": ""}, "does not name its tables"),
        ({"connection.url": "jdbc:h2:mem:x;password=s3cret"}, "connection.url is not understood"),
        ({"connector.class": "FileStreamSource"}, "Only JdbcSourceConnector"),
        ({"poll.interval.ms": "1,000"}, "Write a whole number"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, change, cause):
    with pytest.raises(WrongCall, match=cause) as refusal:
        converted(tmp_path, SOURCE | change)
    assert "s3cret" not in str(refusal.value) and not (tmp_path / "topics").exists()


def test_a_converted_pair_goes_on_after_the_offset(rig, scratch):
    source, target = scratch("postgresql").make_orders(10), scratch("mysql")
    rig.configure()
    for name, db in (("source", source), ("sink", target)):
        link = {
            "connection.url": f"jdbc:{db.dialect}://127.0.0.1:{db.server.port}/{db.name}",
            "connection.user": db.server.user,
        }
        own = SOURCE | {"query": "select * from orders", "table.whitelist": None, "topic.prefix": "copy"}
        own = (
            own
            if name == "source"
            else {"connector.class": "x.JdbcSinkConnector", "topics": "copy", "auto.create": True}
        )
        (rig.folder / f"{name}.json").write_text(json.dumps(own | link))
    rig.cli("from-connect", rig.folder / "source.json", rig.folder / "sink.json", "--offset", 6)
    [file] = rig.folder.glob("topics/*")  # db.timezone is not carried over, and these rows have no times.
    file.write_text(file.read_text().replace("enabled: false", ""))
    rig.deliver()
    assert target.orders("copy") == source.orders()[6:]


def test_json_below_a_comment_is_reported_as_json(tmp_path):
    (file := tmp_path / "source.json").write_text("// exported\n" + json.dumps({"config": SOURCE}))
    with pytest.raises(WrongCall, match=":1: this is not valid JSON"):
        read_connectors(file)


def test_a_name_that_the_locale_cannot_print_is_escaped(local_rig, tmp_path):
    (file := tmp_path / "source.json").write_text(json.dumps({"name": "Zoë", "config": SOURCE}))
    local_rig.forks = False
    local_rig.environment["PYTHONIOENCODING"] = "ascii"
    assert "Zo\\xeb" in local_rig.cli("from-connect", file, "--dry-run")


@pytest.mark.parametrize("kind", [None, "MaskField$Value", "ReplaceField$Value"])
def test_a_service_that_would_publish_hidden_columns_is_not_enabled(tmp_path, monkeypatch, kind):
    source = {key: value for key, value in SOURCE.items() if key != "db.timezone"}
    hiding = {"transforms": "t", "transforms.t.type": kind, "transforms.t.exclude": "card"}
    report = converted(tmp_path, source | (hiding if kind else {}))
    monkeypatch.setenv("SHOP_PASSWORD", "x")
    assert load_project(tmp_path).services["orders"].enabled == (kind is None) == ("enabled: false" not in report)
