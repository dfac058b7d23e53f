"""Makes a service that follows the log of a Debezium connector's database, from where the connector has stopped."""

import re
from collections.abc import Callable
from copy import deepcopy
from fnmatch import fnmatchcase

from ismstream.config.writing import as_identifier
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import as_globs, overlap
from ismstream.operations.connect.result import Config, Conversion, hide
from ismstream.operations.connect.sink_alone import convert_sink_alone
from ismstream.operations.connect.sinks import (
    ANY_SCHEMA,
    ANY_TABLE,
    Origin,
    table_names,
    table_sink,
    takes,
    topic_sink,
    with_placeholders,
)
from ismstream.operations.connect.table_patterns import check_choice, check_entries, check_routers
from ismstream.operations.connect.transforms import Transforms, quoted, read_transforms

HasTopics = Callable[[Connector], bool]  # whether a sink connector's topics may be there


def _globs(source: Connector, *keys: str) -> list[str]:
    found = []
    for entry in source.names(*keys):
        if (globs := as_globs(entry)) is None:
            raise WrongCall(
                f"{source.name}: {entry[:80]} in {keys[0]} is not understood", "Use names, .* and (a|b) only."
            )
        found += globs
    return found


def _tables(source: Connector, *keys: str) -> list[str]:
    """Debezium matches `schema.table` as a whole, so a pattern without a dot has it in one of its wildcards."""
    found = []
    for glob in _globs(source, *keys):
        places = [f"{glob[:at]}*.{glob[at:]}" for at, sign in enumerate(glob) if sign == "*"]
        found += [glob] if "." in glob else places or [f"*.{glob}"]
    return found


def _common_schema(source: Connector, one: str, other: str) -> str | None:
    for narrow, wide in ((one, other), (other, one)):
        if fnmatchcase(narrow, wide):
            return narrow
    if "*" in one and "*" in other and overlap(one, other):
        raise WrongCall(f"{source.name}: its lists choose the schemas {one} and {other}", "Choose them in one list.")
    return None


def _selection(source: Connector) -> tuple[list[str], list[str]]:
    """Patterns of the tables to follow, and of those to leave out."""
    level = "schema" if source.dialect == "postgresql" else "database"
    schemas = _globs(source, f"{level}.include.list", f"{level}.whitelist") or ["*"]
    tables = _tables(source, "table.include.list", "table.whitelist") or ["*.*"]
    pairs = ((schema, *table.split(".", 1)) for table in tables for schema in schemas)
    within = [f"{both}.{name}" for schema, own, name in pairs if (both := _common_schema(source, own, schema))]
    left_out = _tables(source, "table.exclude.list", "table.blacklist")
    left_out += [f"{schema}.*" for schema in _globs(source, f"{level}.exclude.list", f"{level}.blacklist")]
    return list(dict.fromkeys(within)), left_out


def _private(conversion: Conversion, source: Connector) -> Config:
    def columns(*keys: str) -> list[str]:
        found = [re.sub(r"^(\*\.)+", "", glob) for glob in _globs(source, *keys)]
        if any("*" in name for name in found):
            conversion.differs(source, f"a pattern in {keys[0]}. List those columns in source.omit or source.mask")
        return [name for name in found if "*" not in name]

    lengths = {
        key: found for key in source.settings if (found := re.fullmatch(r"column\.mask\.with\.(\d{1,3})\.chars", key))
    }
    masks = {name: {"constant": "*" * int(found[1])} for key, found in lengths.items() for name in columns(key)}
    return {
        key: value
        for key, value in {"omit": columns("column.exclude.list", "column.blacklist"), "mask": masks}.items()
        if value
    }


def _start(conversion: Conversion, source: Connector, prefix: str) -> Config:
    loads = source.word("snapshot.mode", default="initial") not in (
        "never",
        "no_data",
        "schema_only",
        "schema_only_recovery",
        "recovery",
    )
    if source.word("snapshot.mode") == "initial_only":
        conversion.differs(source, "snapshot.mode=initial_only. The service also follows the changes after its load")
    offset = next((offset for partition, offset in source.offsets if partition.get("server") == prefix), None)
    is_loading = offset and offset.get("snapshot") not in (None, False, "false", "INCREMENTAL")
    is_loading = is_loading and offset and not (offset.get("snapshot_completed") or offset.get("last_snapshot_record"))
    found: Config = {}
    if source.dialect == "postgresql":
        if source.word("plugin.name", default="pgoutput") != "pgoutput":
            conversion.notes.append(
                f"{source.name}: its slot, which is not for pgoutput. All tables are loaded again; drop it"
            )
            return {}
        found = {
            "slot": source.take("slot.name", default="debezium"),
            "publication": source.take("publication.name", default="dbz_publication"),
        }
        if source.word("slot.drop.on.stop") == "true":
            conversion.differs(source, "slot.drop.on.stop. Set it to false before the connector is stopped")
    if is_loading:
        conversion.notes.append(f"{source.name}: its snapshot, which had not ended. All tables are loaded again")
        return found
    if source.dialect == "postgresql":
        if not offset:  # Whether it has ever run, only its slot can tell.
            conversion.steps.append(f"Stop {source.name} only after its snapshot has ended.")
        return found | {"start_after": "slot"} | ({} if offset else {"initial_load": loads})
    if not offset or "file" not in offset:
        conversion.notes.append(f"{source.name}: no offset, so all tables are loaded again")
        return {}
    if source.is_running:
        conversion.differs(source, "its offset, which moves while it runs. Stop it, and convert it again")
    return {"start_after": f"{offset['file']}:{offset.get('pos', 4)}"}


def _outbox(conversion: Conversion, source: Connector, transforms: Transforms) -> Config:
    def setting(key: str, default: str = "") -> str:
        return source.take(f"{transforms.outbox}{key}", default=default)

    route = f"#{setting('route.by.field', 'aggregatetype')}#"
    if setting("route.topic.regex", "(?<routedByValue>.*)") != "(?<routedByValue>.*)" or transforms.routes:
        conversion.differs(source, "how it names its topics. Compute the name in the sink's `columns`")
    sink: Config = {
        "topic": setting("route.topic.replacement", "outbox.event.${routedByValue}").replace("${routedByValue}", route),
        "format": "raw",
        "key": [setting("table.field.event.key", "aggregateid")],
        "value": setting("table.field.event.payload", "payload"),
        "headers": {"id": setting("table.field.event.id", "id")},
        "where": "\"#operation\" <> 'update'",  # The router passes over an update.
    }
    sink |= {"time": time} if (time := setting("table.field.event.timestamp")) else {}
    for column, place, *name in (
        f"{one}:".split(":") for one in source.names(f"{transforms.outbox}table.fields.additional.placement")
    ):
        if place == "header":
            sink["headers"][next(filter(None, name), column)] = column
        elif place == "partition":
            sink["partition"] = f"{quoted(column)}::integer"
        else:
            conversion.differs(
                source, f"the field {column} in its records' envelope. Build the value in the sink's `value`"
            )
    expands, is_bare = setting("table.expand.json.payload").lower() == "true", False
    for part in ("key", "value"):
        converter = source.settings.get(f"{part}.converter", "").lower()
        is_bare = (
            converter.endswith("jsonconverter") and source.settings.get(f"{part}.converter.schemas.enable") == "false"
        )
        if is_bare and not (part == "value" and expands):  # It has written a JSON string.
            sink[part] = f"to_json({quoted(sink['key'][0] if part == 'key' else sink[part])}::varchar)"
        elif not (is_bare or re.search("string|byte|binary", converter)):
            what = f"how its records' {part}s are written. They become the column's own bytes"
            conversion.differs(source, what) if converter else conversion.notes.append(f"{source.name}: {what}")
    return sink


def _origins(
    source: Connector, prefix: str, tables: list[str], sinks: list[Connector], transforms: Transforms
) -> list[Origin]:
    """Each table that is named, here or by a sink connector's topic, and for each pattern one that stands for all."""
    named = (
        topic.removeprefix(f"{prefix}.")
        for sink in sinks
        for topic in sink.names("topics")
        if topic.startswith(f"{prefix}.")
    )
    places = [*(name for name in named if any(fnmatchcase(name, glob) for glob in tables)), *tables]
    found = []
    for schema, table in (place.split(".", 1) for place in dict.fromkeys(places)):
        schema, table = ANY_SCHEMA if "*" in schema else schema, ANY_TABLE if "*" in table else table
        found.append(
            Origin(
                transforms.topic(f"{prefix}.{schema}.{table}"), source.take("database.dbname") or schema, schema, table
            )
        )
        if schema == ANY_SCHEMA and source.dialect == "postgresql":
            found.append(Origin(transforms.topic(f"{prefix}.public.{table}"), found[-1].database, "public", table))
    return list(dict.fromkeys(found))


def _globs_of(origin: Origin, tables: list[str]) -> list[str]:
    """What it stands for among the source connector's tables."""
    if origin.schema != ANY_SCHEMA and origin.table != ANY_TABLE:
        return [f"{origin.schema}.{origin.table}"]
    return [
        f"{schema if origin.schema == ANY_SCHEMA else origin.schema}.{table}"
        for schema, table in (glob.split(".", 1) for glob in tables)
        if ("*" in schema if origin.schema == ANY_SCHEMA else fnmatchcase(origin.schema, schema))
        and ("*" in table if origin.table == ANY_TABLE else table == origin.table)
    ]


def _misnamed(origins: list[Origin], topic: str) -> list[Origin]:
    return [
        one
        for one in origins
        if one.topic != topic.replace("#SCHEMA_NAME#", one.schema).replace("#TABLE_NAME#", one.table)
    ]


def convert_debezium_source(
    conversion: Conversion, source: Connector, sinks: list[Connector], has_topics: HasTopics
) -> list[Connector]:
    """Returns the sink connectors that it feeds."""
    if not (prefix := source.take("topic.prefix", "database.server.name")):
        raise WrongCall(f"{source.name} has no topic.prefix", "Add it.")
    tables, left_out = _selection(source)
    schemas = [schema for schema, _, _ in (table.partition(".") for table in tables) if "*" not in schema]
    default = "public" if source.dialect == "postgresql" else next(iter(schemas), "")
    source.settings.setdefault("database.dbname", default if source.dialect == "mysql" else "")
    reading: Config = {"system": conversion.system(source), "follow": "log", "tables": tables}
    reading |= (
        ({"exclude": left_out} if left_out else {}) | _start(conversion, source, prefix) | _private(conversion, source)
    )
    service: Config = {"source": reading, "sinks": {}}
    transforms = read_transforms(source, conversion.notes, Transforms(has_envelope=True), "table")
    origins = _origins(source, prefix, tables, sinks, transforms)
    check_routers(conversion, source, transforms, [f"{prefix}.{one.schema}.{one.table}" for one in origins])
    taken = {sink.name: some for sink in sinks if (some := [one for one in origins if takes(sink, one.topic)])}
    fed = [sink for sink in sinks if sink.name in taken and not transforms.outbox]
    own = {sink.name: read_transforms(sink, conversion.notes, transforms, "table") for sink in fed}
    hidden = hide(reading, next(iter(own.values())) if len(own) == 1 else transforms, [])
    for sink in fed:
        check_choice(conversion, sink, sink.take("topics.regex"), [one.topic for one in origins])
        check_routers(conversion, sink, own[sink.name], [one.topic for one in taken[sink.name]])
        made = table_sink(conversion, sink, own[sink.name], hidden, service, of_changes=True)
        made |= table_names(sink, own[sink.name], taken[sink.name], default)
        is_postgresql = conversion.systems[made["system"]]["url"].startswith("postgresql")
        if (
            is_postgresql
            and "." not in made.get("table", "")
            and any(one.schema != default for one in taken[sink.name])
        ):
            made["schema"] = "public"
        service["sinks"][as_identifier(sink.name)] = made
        check_entries(conversion, sink, made)
        if taken[sink.name] != taken[fed[0].name]:
            conversion.differs(
                sink, f"its choice of tables, which is not that of {fed[0].name}. A service's sinks take all"
            )
    if fed and (chosen := taken[fed[0].name]) != origins:
        reading["tables"] = list(dict.fromkeys(glob for one in chosen for glob in _globs_of(one, tables)))
    if transforms.outbox:
        service["sinks"] = {"events": _outbox(conversion, source, transforms)}
    elif not fed:
        topic = with_placeholders(transforms.topic(f"{prefix}.{ANY_SCHEMA}.{ANY_TABLE}"))
        service["sinks"] = {"records": (made := topic_sink(conversion, source, topic, transforms, hidden))}
        # A router may be written for one schema's or one table's name.
        if _misnamed(origins, topic) and len({one.schema for one in origins}) == 1:
            made["topic"] = with_placeholders(transforms.topic(f"{prefix}.{origins[0].schema}.{ANY_TABLE}"))
        made["tables"] = {
            f"{one.schema}.{one.table}": {"topic": one.topic} for one in _misnamed(origins, made["topic"])
        }
        check_entries(conversion, source, made)
    conversion.add([source.name], service, [source, *fed])
    # What the source connector has written and a sink connector has not, only the topics still have.
    written = Transforms(has_envelope=transforms.has_envelope, key=deepcopy(transforms.key))
    rests = [name for sink in fed if has_topics(sink) for name in convert_sink_alone(conversion, sink, written, source)]
    if rests:
        reading["wait_for"] = rests
        conversion.steps.append(
            f"Stop {source.name} and its sink connectors. {', '.join(rests)} delivers what is left in the topics. "
            "Once the log is followed, remove that and source.wait_for."
        )
    else:
        drain = ", and let its sink connectors finish first: the project's Kafka does not have their topics"
        conversion.steps.append(f"Stop {source.name}{drain * bool(fed)}.")
    return fed
