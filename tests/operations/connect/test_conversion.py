import json

import pytest
from confluent_kafka import TopicPartition
from ruamel.yaml import YAML

from ismstream.config.loader import load_project
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.command import from_connect
from ismstream.operations.connect.connectors import read_connectors
from tests.connect import JSON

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
    """Each is a config, and the sink may be the text of a properties file."""
    given = {"shop.json": source and json.dumps({"name": "shop", "config": source})}
    given["ledger.properties"] = json.dumps(sink) if isinstance(sink, dict) else sink
    if isinstance(offset, list):
        entries = [{"partition": partition, "offset": own} for partition, own in offset]
        (offset := folder / "offsets.json").write_text(json.dumps({"offsets": entries}))
    files = [folder / name for name, text in given.items() if text and (folder / name).write_text(text)]
    return "\n".join(from_connect(folder, list(map(str, files)), (), offset and str(offset), dry_run=False))


def services(folder):
    load_project(folder)
    return {file.stem: YAML(typ="safe").load(file) for file in folder.glob("topics/*")}


def test_tables_sinks_and_offsets_are_carried_over_and_the_rest_is_listed(tmp_path, monkeypatch):
    (tmp_path / "ismstream.yaml").write_text("# mine\nsystems:\n  shop: sqlite:///other.db\n")
    offsets = {
        "offsets": [{"partition": {"protocol": "1", "table": "shop.public.orders"}, "offset": {"incrementing": 42}}]
    }
    (tmp_path / "offsets.json").write_text(json.dumps(offsets))
    report = converted(tmp_path, SOURCE, SINK, str(tmp_path / "offsets.json"))
    for note in (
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
    assert orders.source.mask["card"].constant == ""
    assert (sink.columns, orders.commit.rollback) == ({"seq": "seq", "amount": "amount"}, "failed_rows")
    assert (refunds.source.start_after, refunds.sinks["records"].topic) == (0, "shop-refunds")
    with pytest.raises(WrongCall, match="exists already"):
        converted(tmp_path, SOURCE, SINK)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "timestamp"}, "names no timestamp.column.name"),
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


PLAIN = {key: SOURCE[key] for key in ("connector.class", "topic.prefix")} | {
    "connection.url": "jdbc:postgresql://a/shop"
}
TO_TABLE = {
    "connector.class": "io.confluent.connect.jdbc.JdbcSinkConnector",
    "connection.url": "jdbc:postgresql://b/dw",
}
DEBEZIUM = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.hostname": "a",
    "database.dbname": "shop",
    "plugin.name": "pgoutput",
    "topic.prefix": "shop",
}


def transforms(**kinds):
    """Each is a kind and its settings, under an alias."""
    own = {
        f"transforms.{alias}.{key}": value
        for alias, (kind, settings) in kinds.items()
        for key, value in (settings | {"type": kind}).items()
    }
    return {"transforms": ",".join(kinds), **own}


@pytest.mark.parametrize(
    ("transform", "hidden"),
    [
        (("MaskField$Value", {"fields": "card", "replacement": "x"}), {"mask": {"card": {"constant": "x"}}}),
        (("ReplaceField$Value", {"exclude": "card"}), {"omit": ["card"]}),
        (("ReplaceField$Value", {"exclude": "card", "predicate": "p"}), None),
        (("MaskField$Value", {"exclude": "card"}), None),
        (("Flatten$Value", {}), None),
    ],
)
def test_a_hidden_column_stays_hidden_or_the_service_is_not_enabled(tmp_path, transform, hidden):
    source = PLAIN | {"mode": "incrementing", "incrementing.column.name": "seq", "table.whitelist": "orders"}
    report = converted(tmp_path, source | transforms(t=transform))
    orders = services(tmp_path)["orders"]
    assert orders.get("enabled", True) == bool(hidden) == ("enabled: false" not in report)
    assert (hidden or {}).items() <= orders["source"].items()


def test_the_current_settings_of_a_timestamp_source_and_its_offsets(tmp_path):
    source = PLAIN | {"mode": "timestamp+incrementing", "db.timezone": "Asia/Seoul"}
    source |= {
        "table.include.list": r".*\.public\.orders,.*sales\.re.*",
        "incrementing.column.mapping": ".*orders:id,.*:no",
    }
    source |= {"timestamp.columns.mapping": ".*orders:[changed|made],.*:at"}
    sink = TO_TABLE | {"topics.regex": "shop-.*", "insert.mode": "upsert", "pk.mode": "record_value", "pk.fields": "id"}
    offset = {"timestamp": 1700000000123, "timestamp_nanos": 123456000, "incrementing": 5}
    converted(tmp_path, source, sink, [({"table": "shop.sales.refunds"}, offset)])
    orders, refunds = (services(tmp_path)[name] for name in ("orders", "refunds"))
    assert (orders["source"]["table"], orders["source"]["timestamp"]) == ("public.orders", ["changed", "made"])
    assert (refunds["source"]["key"], refunds["source"]["start_after"]) == (["no"], "2023-11-15 07:13:20.123455")
    assert (
        orders["sinks"] == {"ledger": {"system": "dw", "table": "shop-orders", "key": ["id"]}}
        and "enabled" not in orders
    )


def test_a_sink_alone_goes_on_with_its_group_and_does_what_its_transforms_did(rig, kafka, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql")
    rig.configure()
    steps = transforms(
        a=("ReplaceField$Value", {"renames": "n:order,card:pan", "exclude": "junk"}),
        b=("Cast$Value", {"spec": "order:int32,flag:string"}),
        c=("MaskField$Value", {"fields": "pan,pin"}),
        d=("TimestampConverter$Value", {"field": "ms", "target.type": "Timestamp"}),
        e=("TimestampConverter$Value", {"field": "day", "target.type": "Date", "format": "dd.MM.yyyy"}),
        f=("InsertField$Value", {"offset.field": "at!", "static.field": "by", "static.value": "it's"}),
        g=("RegexRouter", {"regex": "(?<all>.*)", "replacement": "copy"}),
    )
    sink = TO_TABLE | steps | {"connection.url": f"jdbc:postgresql://127.0.0.1:{target.server.port}/{target.name}"}
    sink |= {"connection.user": target.server.user, "topics": topic, "auto.create": "true", "name": topic}
    sink |= {"insert.mode": "upsert", "pk.mode": "record_key", "pk.fields": "id", "delete.enabled": "true"}
    row = {"n": 2.9, "flag": True, "card": "4111", "pin": 1234, "junk": 1, "ms": 1500, "day": "29.02.2024"}
    kafka.send(topic, *((b"%d" % n, row) for n in (1, 2, 3)), (b"3", None))
    member = kafka.cluster.consumer(f"connect-{topic}")
    member.commit(offsets=[TopicPartition(topic, 0, 1)], asynchronous=False)
    member.close()
    assert "Everything is carried over" in converted(rig.folder, None, sink)
    rig.deliver()
    assert target.column("select to_jsonb(copy) from copy") == [
        {
            "id": "2",
            "order": 2,
            "flag": "true",
            "pan": "",
            "pin": 0,
            "ms": "1970-01-01T00:00:01.5",
            "day": "2024-02-29",
            "at": 1,
            "by": "it's",
        }
    ]


def test_a_debezium_source_alone_goes_on_writing_its_topics(tmp_path):
    source = DEBEZIUM | {
        "table.include.list": r"public\.(orders|items),sales\..*",
        "column.exclude.list": r"public\.orders\.ssn",
    }
    converted(
        tmp_path,
        source | {"value.converter": JSON, "value.converter.schemas.enable": "false"},
        offset=[({"server": "shop"}, {"lsn": 5})],
    )
    assert services(tmp_path)["shop"] == {
        "source": {
            **{"system": "shop", "follow": "log", "tables": ["public.orders", "public.items", "sales.*"]},
            **{
                "slot": "debezium",
                "publication": "dbz_publication",
                "start_after": "slot",
                "omit": ["public.orders.ssn"],
            },
        },
        "sinks": {
            "records": {"topic": "shop.#SCHEMA_NAME#.#TABLE_NAME#", "format": {"type": "debezium", "schemas": False}}
        },
    }


def test_a_pair_keeps_its_tables_names_and_an_unfinished_snapshot_is_made_again(tmp_path):
    sink = TO_TABLE | transforms(u=("io.debezium.transforms.ExtractNewRecordState", {})) | {"insert.mode": "upsert"}
    sink |= {"topics.regex": r"shop\.public\..*", "pk.mode": "record_key", "table.name.format": "ods_${topic}"}
    route = transforms(r=("RegexRouter", {"regex": r"shop\.public\.(.*)", "replacement": "$1"}))
    sink |= route | {"transforms": "u,r"}
    assert "loaded again" in converted(tmp_path, DEBEZIUM, sink, [({"server": "shop"}, {"snapshot": "INITIAL"})])
    shop = services(tmp_path)["shop"]
    assert "start_after" not in shop["source"] and shop["source"]["tables"] == ["public.*"]
    assert shop["sinks"]["ledger"] == {
        "system": "dw",
        "table": "ods_#TABLE_NAME#",
        "where": "\"#operation\" not in ('delete', 'truncate')",
    }


def test_the_outbox_router_becomes_a_raw_sink(tmp_path):
    router = {"table.fields.additional.placement": "type:header:eventType", "route.by.field": "kind"}
    converted(
        tmp_path,
        DEBEZIUM
        | {"table.include.list": "public.outbox"}
        | transforms(o=("io.debezium.transforms.outbox.EventRouter", router)),
    )
    assert services(tmp_path)["shop"]["sinks"]["events"] == {
        **{"topic": "outbox.event.#kind#", "format": "raw", "key": ["aggregateid"], "value": "payload"},
        **{"headers": {"id": "id", "eventType": "type"}, "where": "\"#operation\" <> 'update'"},
    }


MIRRORING = TO_TABLE | {"connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector", "insert.mode": "upsert"}
MIRRORING |= {"primary.key.mode": "record_key", "delete.enabled": "true"}


@pytest.mark.parametrize(
    ("source", "topics", "note"),
    [
        (
            DEBEZIUM | {"table.include.list": "public.t"},
            {"topics": "shop.public.t,crm.u"},
            "its topics crm.u, which no",
        ),
        (None, {"topics.regex": r"shop\..*"}, "the names of the tables for shop.*"),
    ],
)
def test_a_service_that_would_deliver_other_tables_is_disabled(tmp_path, source, topics, note):
    assert note in converted(tmp_path, source, MIRRORING | topics)
    assert not any(service.get("enabled", True) for service in services(tmp_path).values())


def test_a_pattern_of_tables_is_not_widened(tmp_path):
    source = DEBEZIUM | {"table.include.list": "public.order_.*,sales.x"}
    converted(tmp_path, source, MIRRORING | {"topics.regex": r"shop\.public\..*"})
    assert services(tmp_path)["shop"]["source"]["tables"] == ["public.order_*"]


def unlisted(**settings):
    source = {key: value for key, value in DEBEZIUM.items() if not key.endswith(".list")}
    return source | {f"{name.replace('_', '.')}.list": value for name, value in settings.items()}


@pytest.mark.parametrize(
    ("source", "tables", "exclude"),
    [
        (unlisted(table_exclude="hr.*,.*_tmp"), ["*.*"], ["hr*.*", "*.*_tmp"]),
        (unlisted(table_include="public.*,.*old.*"), ["public*.*", "*.*old*", "*old*.*"], None),
        (unlisted(schema_include="t_a,public", table_include=r"t_.*\.x,public.y"), ["t_a.x", "public.y"], None),
    ],
)
def test_lists_choose_the_tables_that_debezium_chooses(tmp_path, source, tables, exclude):
    converted(tmp_path, source)
    reading = services(tmp_path)["shop"]["source"]
    assert (reading["tables"], reading.get("exclude")) == (tables, exclude)


def router(regex, replacement="$1"):
    return transforms(r=("RegexRouter", {"regex": regex, "replacement": replacement}))


PUBLIC = unlisted(table_include=r"public\..*")


@pytest.mark.parametrize(
    ("source", "sink", "is_enabled"),
    [
        (PUBLIC, {"topics.regex": r"shop\.public\..*|crm\..*"}, False),
        (PUBLIC, {"topics.regex": r"(shop|crm)\.public\..*"}, True),
        (PUBLIC, {"topics.regex": r"shop\.public\.(?!cards).*"}, False),
        (PUBLIC, {"topics.regex": r"shop\.public\.[a-z]+"}, False),
        (PUBLIC, {"topics.regex": r"shop\..*"} | router(r"shop\.public\.tbl_(.*)"), False),
        (PUBLIC, {"topics.regex": r"shop\..*"} | router(r"([^.]+)\.([^.]+)\.([^.]+)", "$3"), True),
        (PUBLIC | router("(.*)orders_shard_.*", "$1orders"), None, False),
        (PUBLIC | router(r"shop\.public\.(?<table>.*)"), None, True),
        (unlisted() | router(r"shop\.public\.(.*)"), None, False),
        (unlisted(), {"topics.regex": r"shop\.(public|sales)\..*"}, False),
    ],
)
def test_a_pattern_whose_tables_a_connector_tells_apart_is_disabled(tmp_path, source, sink, is_enabled):
    report = converted(tmp_path, source, sink and MIRRORING | sink)
    assert services(tmp_path)["shop"].get("enabled", True) is is_enabled
    assert ("List the tables" in report) is not is_enabled
    assert "ismstream" not in repr(services(tmp_path)["shop"])
