"""Makes a sink of Confluent's or Debezium's JDBC sink connector, or of the records that a source writes."""

import re
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import for_python
from ismstream.operations.connect.result import Config, Conversion
from ismstream.operations.connect.transforms import Transforms

_OPERATIONS = {"insert": "insert", "upsert": "upsert", "update": "update_ignore"}
ANY_TABLE, ANY_SCHEMA = "ismstreamtable", "ismstreamschema"  # stand for every name on the way through the routers


class Origin(NamedTuple):
    """A table, with the topic on which its records reach the sink connectors."""

    topic: str
    database: str = ""
    schema: str = ""
    table: str = ""


def takes(sink: Connector, topic: str) -> bool:
    try:
        pattern = for_python(sink.take("topics.regex", default="(?!)"))
        sink.offered.add(topic)
        return topic in sink.names("topics") or bool(re.fullmatch(pattern, topic))
    except re.error as error:
        raise WrongCall(f"{sink.name}: topics.regex is not understood: {error}", "List them in `topics`.") from None


def table_name(sink: Connector, transforms: Transforms, origin: Origin) -> str:
    """Debezium's sink has no dots in a name, and Confluent's reads them as a catalog and a schema."""
    topic = transforms.topic(origin.topic)
    values = {
        "topic": topic.replace(".", "_") if sink.is_debezium else topic,
        "source.table": origin.table, "source.schema": origin.schema, "source.db": origin.database,
    }  # fmt: skip
    form = sink.take("collection.name.format", "table.name.format", default="${topic}")
    name = re.sub(r"\$\{([\w.]+)\}", lambda found: values.get(found[1]) or found[0], form)
    if "${" in name:
        raise WrongCall(f"{sink.name}: its table's name {form[:80]} is not understood", "Use ${topic} in it.")
    return ".".join(name.split(".")[-2:])


def with_placeholders(name: str) -> str:
    return name.replace(ANY_TABLE, "#TABLE_NAME#").replace(ANY_SCHEMA, "#SCHEMA_NAME#")


def table_names(sink: Connector, transforms: Transforms, origins: Sequence[Origin], default: str) -> Config:
    """For a sink of changes: one name for all tables where that is right, and else each table's own."""
    names = {one: table_name(sink, transforms, one) for one in origins}
    first = origins[0]
    stem, has_table, _ = first.topic.rpartition(first.table)
    general = first._replace(topic=stem + ANY_TABLE, table=ANY_TABLE) if has_table else first
    pattern = table_name(sink, transforms, general)
    if len(origins) == 1 and first.table != ANY_TABLE:
        pattern = ANY_TABLE if names[first] == first.table else names[first]
    found: Config = {} if pattern == ANY_TABLE else {"table": with_placeholders(pattern)}
    others = {
        one.table if one.schema in ("", default) else f"{one.schema}.{one.table}": {"table": name}
        for one, name in names.items()
        if name != pattern.replace(ANY_TABLE, one.table)
    }
    return found | ({"tables": others} if others else {})


def table_sink(
    conversion: Conversion,
    connector: Connector,
    transforms: Transforms,
    hidden: Transforms,
    service: Config,
    *,
    of_changes: bool,
) -> Config:
    """All of it but its table's name."""
    source, transforms = service["source"], deepcopy(transforms)
    sink: Config = {"system": conversion.system(connector)}
    if (mode := connector.word("insert.mode", default="insert")) not in _OPERATIONS:
        raise WrongCall(f"{connector.name}: insert.mode is {mode[:40]}", "Use insert, upsert or update.")
    key = _key(conversion, connector, transforms, source, mode, of_changes=of_changes)
    deletes = connector.word("delete.enabled") == "true" and not transforms.drops_deletes
    evolves = connector.word("schema.evolution") == "basic"
    is_topic, is_polled = "topic" in source, "timestamp" in source
    if of_changes:
        if mode == "update":
            conversion.differs(connector, "insert.mode=update. A mirror also inserts the rows that it lacks")
        # A history has columns for each change's serial and operation, which Connect's table lacks.
        sink |= {"operation": "insert", "new_columns": "ignore"} if mode == "insert" and not deletes else {}
        sink |= {"key": key} if key and "operation" not in sink else {}
        passed_over = ["'delete'"] * (not deletes) + ["'truncate'"] * (connector.word("truncate.enabled") != "true")
        sink |= {"where": f'"#operation" not in ({", ".join(passed_over)})'} if passed_over and not is_polled else {}
    else:
        sink |= {"operation": _OPERATIONS[mode]} if key and (mode != "insert" or is_topic) else {}
        sink |= {"key": key} if key else {}
        source |= {"tombstones": "ignore"} if is_topic and not deletes else {}
        if deletes and not is_topic:
            conversion.differs(connector, "delete.enabled. Deletions need a change table, or follow: log")
    sink |= {"create": True} if connector.word("auto.create") == "true" or evolves else {}
    sink |= {"new_columns": "add"} if connector.word("auto.evolve") == "true" or evolves else {}
    if listed := connector.names("fields.whitelist", "field.include.list"):
        transforms.only = [name for name in dict.fromkeys([*key, *listed]) if name in (transforms.only or [name])]
    for name in connector.names("field.exclude.list"):
        transforms.exclude(name)
    if any(":" in name for name in (*listed, *connector.names("field.exclude.list"))):
        conversion.differs(connector, "the fields that it lists by topic. Give them in the sink's `tables`")
    if connector.word("errors.tolerance") == "all":
        service["commit"] = {"rollback": "failed_rows"}
        connector.used |= {name for name in connector.settings if name.startswith("errors.deadletterqueue")}
    if connector.word("db.timezone", "use.time.zone", "database.time_zone", default="utc") not in (
        "utc",
        "etc/utc",
        "gmt",
    ):
        conversion.differs(connector, "db.timezone or use.time.zone. Shift the times in the sink's `columns`")
    sink |= transforms.mapping(hidden)
    if sink.get("new_columns") == "ignore" and "columns" in sink and "other_columns" not in sink:
        conversion.differs(connector, "its table needs the columns _serial, _operation and _unchanged")
        del sink["new_columns"]
    return sink


def _key(
    conversion: Conversion, connector: Connector, transforms: Transforms, source: Config, mode: str, *, of_changes: bool
) -> list[str]:
    key_mode = connector.word("pk.mode", "primary.key.mode", default="none")
    fields = connector.names("pk.fields", "primary.key.fields")
    if key_mode == "kafka" and "topic" in source and len(fields) in (0, 3):
        names = fields or ["__connect_topic", "__connect_partition", "__connect_offset"]
        for name, part in zip(names, ("#topic", "#partition", "#offset"), strict=True):
            transforms.compute(name, part)
        return names
    key = {"record_value": fields, "record_key": fields or transforms.key}.get(key_mode, [])
    if key_mode == "record_key" and not transforms.has_own_key and "timestamp" not in source:
        if of_changes:  # A change has its table's key.
            return [] if not transforms.key else key
        if "topic" in source:
            source |= {"key": key} if key else {}
    if key_mode not in ("none", "record_value", "record_key") or (not key and (mode != "insert" or key_mode != "none")):
        key = [source["serial"]] if "serial" in source else []
        conversion.differs(
            connector, f"pk.mode={key_mode}. The sink's key is {key[0] if key else 'missing'}; check that"
        )
    return key


def record_format(conversion: Conversion, connector: Connector) -> str:
    """Of the records that it reads or writes. Unless its config says otherwise, the worker's are taken for JSON."""
    converter = connector.settings.get("value.converter", "json").lower()
    url = connector.take("value.converter.schema.registry.url", "value.converter.apicurio.registry.url")
    if url and not url.startswith("${"):
        own = re.sub(r"/apis/registry/v\d/?$", "/apis/ccompat/v6", url.split(",")[0].strip())
        conversion.registry = conversion.registry or re.sub(r"//[^/@]*@", "//", own)
    if not any(word in converter for word in ("json", "avro", "string")):
        conversion.differs(connector, "its value.converter. Only JSON and Avro are read and written")
    return "avro" if "avro" in converter else "json"


def topic_sink(
    conversion: Conversion, source: Connector, topic: str, transforms: Transforms, hidden: Transforms
) -> Config:
    """For a source connector whose records no sink connector takes."""
    has_converter = "value.converter" in source.settings
    sink: Config = {"topic": topic, "format": record_format(conversion, source) if has_converter else "avro"}
    if transforms.has_envelope:
        is_avro = has_converter and sink["format"] == "avro"
        schemas = source.settings.get("value.converter.schemas.enable", "true").lower() == "true"
        sink["format"] = "debezium" if is_avro else {"type": "debezium", "schemas": schemas}
        return sink
    conversion.notes.append(
        f"{source.name}: the exact form of its records. Compare docs/topics.md with what {topic}'s readers expect"
    )
    return sink | ({"key": transforms.key} if transforms.key else {}) | transforms.mapping(hidden)
