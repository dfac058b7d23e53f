"""Makes a service of each table that a source connector reads, with a sink for each connector that takes its topic."""

import re
from dataclasses import dataclass, field
from typing import Any

from ismstream.config.writing import as_identifier
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.systems import system_of
from ismstream.operations.connect.transforms import Transforms, read_transforms

# They tune Connect itself, and nothing stands in for them because nothing needs to.
_NEEDLESS = re.compile(
    r"name|connector\.class|tasks\.max|(key|value|header)\.converter.*|topic\.creation\..*|validate\.non\.null|"
    r"numeric\.(precision\.)?mapping|dialect\.name|quote\.(sql\.)?identifiers|table\.types|table\.poll\.interval\.ms|"
    r"connection\.(attempts|backoff\.ms|pool\..*)|max\.retries|retry\.backoff\.ms|batch\.size|errors\.(log|retry)\..*|"
    r"timestamp\.delay\.interval\.ms"
)
_OPERATIONS = {"insert": "insert", "upsert": "upsert", "update": "update_ignore"}


@dataclass
class Conversion:
    systems: dict[str, dict[str, Any]] = field(default_factory=dict)
    services: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what is not carried over

    def system(self, connector: Connector) -> str:
        name, system = system_of(connector, self.notes)
        while self.systems.setdefault(name, system) != system:
            name += "_2"
        return name


def convert(connectors: list[Connector], offsets: dict[str, int]) -> Conversion:
    kinds: dict[str, list[Connector]] = {"JdbcSourceConnector": [], "JdbcSinkConnector": []}
    for connector in connectors:
        if (kind := connector.settings["connector.class"].rpartition(".")[2]) not in kinds:
            raise WrongCall(
                f"{connector.name} is a {kind}", "Only JdbcSourceConnector and JdbcSinkConnector are converted."
            )
        kinds[kind].append(connector)
    sources, sinks = kinds.values()
    if len(sources) != 1:
        raise WrongCall(
            f"there are {len(sources)} source connectors", "Give one, with the sink connectors of its topics."
        )
    conversion = Conversion()
    _add_services(conversion, sources[0], sinks, offsets)
    for connector in connectors:
        left = [
            key
            for key, value in connector.settings.items()
            if value and key not in connector.used and not _NEEDLESS.fullmatch(key)
        ]
        conversion.notes += [f"{connector.name}: {key}" for key in left]
        connector.changes_data |= bool(left)  # Nobody can say that it does not.
    for name, service in conversion.services.items():
        users = [sources[0], *(sink for sink in sinks if as_identifier(sink.name) in service["sinks"])]
        if any(connector.changes_data for connector in users):
            conversion.services[name] = {"enabled": False, **service}
    conversion.notes = list(dict.fromkeys(conversion.notes))
    return conversion


def _serial(source: Connector, notes: list[str]) -> str | None:
    """None for bulk mode."""
    mode = source.word("mode")
    if mode == "bulk":
        notes.append(f"{source.name}: polling in bulk mode. It becomes a batch service; give that a `schedule`")
        return None
    if mode not in ("incrementing", "timestamp+incrementing"):
        remedy = "Write a service with follow: timestamp, as docs/timestamps.md describes."
        raise WrongCall(f"{source.name}: mode is {mode or 'not set'}, which is not converted", remedy)
    if mode != "incrementing":
        column, source.changes_data = source.take("timestamp.column.name"), True
        notes.append(
            f"{source.name}: following {column}. Updates of rows are NOT delivered, unless you write follow: timestamp"
        )
        notes.append(
            f"{source.name}: in this mode the offset is the serial of the last changed row, and may not be the highest"
        )
    if not (serial := source.take("incrementing.column.name")):
        raise WrongCall(
            f"{source.name} names no incrementing.column.name", "Add it: the table's auto-increment column."
        )
    return serial


def _add_services(conversion: Conversion, source: Connector, sinks: list[Connector], offsets: dict[str, int]) -> None:
    notes, system = conversion.notes, conversion.system(source)
    serial, query = _serial(source, notes), source.take("query")
    tables = [""] if query else source.names("table.whitelist", "table.include.list")
    if not tables or any(re.search(r"[*+?|(\\]", table) for table in tables):
        raise WrongCall(f"{source.name} does not name its tables", "List them in table.whitelist, or give a query.")
    if "" in offsets and len(tables) > 1:
        raise WrongCall(
            f"{source.name} reads {len(tables)} tables, and --offset is one number", "Give its offsets as a file."
        )
    schema, transforms, fed = source.take("schema.pattern"), read_transforms(source, notes), set[str]()
    for table in tables:
        bare = table.rpartition(".")[2]
        whole = f"{schema}.{table}" if re.fullmatch(r"\w+", schema) and table == bare else table
        reading: dict[str, Any] = {"system": system, **({"query": query} if query else {"table": whole})}
        source.take("batch.max.rows")  # Blocks size themselves.
        interval = f"{max(1, source.number('poll.interval.ms', 5000))}ms"
        if serial:
            reading |= {"serial": serial, "interval": interval}
            own = [at for name, at in offsets.items() if name == "" or f".{name}".endswith(f".{whole}") or name == bare]
            reading |= {"start_after": own[0]} if len(own) == 1 else {}
            notes += [
                f"{source.name}: no offset for {table or 'its query'}, so every row is delivered from the start"
            ] * (len(own) != 1)
        topic, name = transforms.topic(source.take("topic.prefix") + bare), as_identifier(bare or source.name)
        takers = [sink for sink in sinks if _takes(sink, topic)]
        service: dict[str, Any] = {**({} if serial else {"kind": "batch"}), "source": reading}
        service["sinks"] = {
            as_identifier(sink.name): _sink(conversion, sink, topic, transforms, service) for sink in takers
        }
        if not takers:
            service["sinks"] = {"records": _topic_sink(source, topic, transforms, notes)}
        fed |= {sink.name for sink in takers}
        conversion.services[as_identifier(table) if name in conversion.services else name] = service
    for sink in (sink for sink in sinks if sink.name not in fed):
        notes.append(f"{sink.name}: the whole connector, because it takes no topic of {source.name}")
        sink.used |= set(sink.settings)
    if fed:
        notes.append(f"{source.name}: its topics are no longer written. If others read them, add a sink with `topic`")


def _takes(sink: Connector, topic: str) -> bool:
    try:
        return topic in sink.names("topics") or bool(re.fullmatch(sink.take("topics.regex", default="(?!)"), topic))
    except re.error as error:
        raise WrongCall(f"{sink.name}: topics.regex is not understood: {error}", "List them in `topics`.") from None


def _quoted(columns: dict[str, str]) -> dict[str, str]:
    return {
        name: origin if origin.isidentifier() else '"' + origin.replace('"', '""') + '"'
        for name, origin in columns.items()
    }


def _topic_sink(source: Connector, topic: str, transforms: Transforms, notes: list[str]) -> dict[str, Any]:
    notes.append(
        f"{source.name}: the exact form of its records. Compare docs/topics.md with what {topic}'s readers expect"
    )
    sink: dict[str, Any] = {
        "topic": topic,
        "format": "json" if "json" in source.settings.get("value.converter", "").lower() else "avro",
    }
    sink |= {"key": transforms.key} if transforms.key else {}
    return sink | ({"columns": _quoted(transforms.columns)} if transforms.columns else {})


def _sink(
    conversion: Conversion, connector: Connector, topic: str, before: Transforms, service: dict[str, Any]
) -> dict[str, Any]:
    notes, transforms = conversion.notes, read_transforms(connector, conversion.notes, before)
    table = connector.take("table.name.format", "collection.name.format", default="${topic}")
    sink: dict[str, Any] = {
        "system": conversion.system(connector),
        "table": table.replace("${topic}", transforms.topic(topic)),
    }
    if (mode := connector.word("insert.mode", default="insert")) not in _OPERATIONS:
        raise WrongCall(f"{connector.name}: insert.mode is {mode[:40]}", "Use insert, upsert or update.")
    key_mode, fields = (
        connector.word("pk.mode", "primary.key.mode", default="none"),
        connector.names("pk.fields", "primary.key.fields"),
    )
    key = {"record_value": fields, "record_key": fields or transforms.key}.get(key_mode, [])
    if key_mode not in ("none", "record_value", "record_key") or (not key and (mode != "insert" or key_mode != "none")):
        connector.changes_data = True
        key = [service["source"]["serial"]] if "serial" in service["source"] else []
        notes.append(
            f"{connector.name}: pk.mode={key_mode}. The sink's key is {key[0] if key else 'missing'}; check that"
        )
    sink |= {"operation": _OPERATIONS[mode]} if mode != "insert" and key else {}
    sink |= {"key": key} if key else {}
    evolves = connector.word("schema.evolution") == "basic"
    sink |= {"create": True} if connector.word("auto.create") == "true" or evolves else {}
    sink |= {"new_columns": "add"} if connector.word("auto.evolve") == "true" or evolves else {}
    columns = transforms.columns
    if listed := connector.names("fields.whitelist", "field.include.list"):
        known = {name: name for name in (*key, *listed)} if columns is None else columns
        columns = {name: known[name] for name in (*key, *listed) if name in known}
    if connector.word("errors.tolerance") == "all":
        service["commit"] = {"rollback": "failed_rows"}
        connector.used |= {name for name in connector.settings if name.startswith("errors.deadletterqueue")}
    if connector.word("delete.enabled") == "true":
        connector.changes_data = True
        notes.append(f"{connector.name}: delete.enabled. Deletions need a change table")
    return sink | ({"columns": _quoted(columns)} if columns else {})
