"""Makes a service of each table that a JDBC source connector reads, with a sink for each connector of its topic."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from ismstream.config.writing import as_identifier
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import as_globs, is_match
from ismstream.operations.connect.result import Config, Conversion, hide
from ismstream.operations.connect.sinks import Origin, table_name, table_sink, takes, topic_sink
from ismstream.operations.connect.transforms import Transforms, read_transforms

_MODES = ("bulk", "incrementing", "timestamp", "timestamp+incrementing")


def _tables(source: Connector) -> list[str]:
    """As `table` or `schema.table`. A pattern stands for those of its tables that have an offset."""
    found, seen = [], [str(partition.get("table", "")) for partition, _ in source.offsets]
    for entry in source.names("table.whitelist", "table.include.list"):
        is_name = bool(source.settings.get("table.whitelist")) and not re.search(r"[*+?|(\\]", entry)
        globs = [entry] if is_name else [re.sub(r"^(\*\.?)+", "", one) for one in as_globs(entry) or ["**"]]
        names = (
            [name for name in seen if is_match(entry, name)] if any("*" in one or not one for one in globs) else globs
        )
        if not names:
            raise WrongCall(
                f"{source.name} does not name its tables", "List them in table.whitelist, or give its offsets."
            )
        found += names
    left_out = source.names("table.blacklist", "table.exclude.list")
    found = [name for name in found if not any(is_match(one, name) or is_match(one, f"x.{name}") for one in left_out)]
    if not found:
        raise WrongCall(f"{source.name} does not name its tables", "List them in table.whitelist, or give a query.")
    schema = source.take("schema.pattern")
    whole = (f"{schema}.{name}" if re.fullmatch(r"\w+", schema) and "." not in name else name for name in found)
    return list(dict.fromkeys(".".join(name.split(".")[-2:]) for name in whole))


def _columns(source: Connector, table: str, plain: str, mapping: str) -> list[str]:
    """From the setting for all tables, or from the first entry of the mapping whose pattern fits this one."""
    spellings = [table, *(f"{start}.{table}" for start in ("x", "public", "x.public", "x.dbo"))]
    spellings += [str(partition["table"]) for partition, _ in source.offsets if _is_of(partition, table)]
    for pattern, _, columns in (entry.rpartition(":") for entry in source.names(mapping)):
        if any(is_match(pattern, name) for name in spellings) or any(
            one.endswith(f".{table}") for one in as_globs(pattern) or ()
        ):
            return [name.strip() for name in columns.strip("[] ").split("|")]
    return source.names(plain)


def _is_of(partition: dict[str, Any], table: str) -> bool:
    name = str(partition.get("table", ""))
    return bool(name) and (f".{name}".endswith(f".{table}") or name == table.rpartition(".")[2])


def _offset(conversion: Conversion, source: Connector, table: str, field: str) -> dict[str, Any] | None:
    own = [
        offset
        for partition, offset in source.offsets
        if (_is_of(partition, table) or not partition.get("table")) and type(offset.get(field)) is int
    ]
    if len(own) != 1:
        conversion.notes.append(
            f"{source.name}: no offset for {table or 'its query'}, so every row is delivered from the start"
        )
    elif source.is_running:
        conversion.differs(source, "its offsets, which move while it runs. Stop it, and convert it again")
    return own[0] if len(own) == 1 else None


def _following(conversion: Conversion, source: Connector, table: str, mode: str) -> Config:
    if mode == "bulk":
        conversion.notes.append(
            f"{source.name}: polling in bulk mode. It becomes a batch service; give that a `schedule`"
        )
        return {}
    serial = _columns(source, table, "incrementing.column.name", "incrementing.column.mapping")
    found: Config = {"interval": f"{max(1, source.number('poll.interval.ms', 5000))}ms"}
    if mode == "incrementing":
        if not serial:
            raise WrongCall(
                f"{source.name} names no incrementing.column.name", "Add it: the table's auto-increment column."
            )
        offset = _offset(conversion, source, table, "incrementing")
        return {"serial": serial[0], **found, **({"start_after": offset["incrementing"]} if offset else {})}
    if not (stamps := _columns(source, table, "timestamp.column.name", "timestamp.columns.mapping")):
        raise WrongCall(
            f"{source.name} names no timestamp.column.name", "Add it: the column with the time of a change."
        )
    found = {"follow": "timestamp", "timestamp": stamps if stamps[1:] else stamps[0], **found}
    found |= {"key": serial} if serial and mode != "timestamp" else {}
    if (zone := source.take("db.timezone", default="UTC")) not in available_timezones():
        raise WrongCall(f"{source.name}: db.timezone is {zone[:40]}", "Write an IANA name, such as Asia/Seoul.")
    found |= {"timezone": zone}
    if (delay := source.number("timestamp.delay.interval.ms", 0)) > 5000:
        found["window"] = f"{delay}ms"
    initial = source.take("timestamp.initial")
    if offset := _offset(conversion, source, table, "timestamp"):
        # Rows with the last time may still be to come, unless the connector too would have missed them.
        micros = int(offset.get("timestamp_nanos") or offset["timestamp"] % 1000 * 10**6) // 1000 - ("key" in found)
        found["start_after"] = _moment(source, offset["timestamp"] // 1000 * 10**6 + micros, zone)
        if "key" in found:
            conversion.notes.append(
                f"{source.name}: the serial of its offset. The rows with the offset's own time come again"
            )
    elif initial:
        found["start_after"] = (
            "latest" if initial == "-1" else _moment(source, source.number("timestamp.initial", 0) * 1000, zone)
        )
    return found


def _moment(source: Connector, micros: int, zone: str) -> str:
    try:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=micros)
        return str(moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None))
    except OverflowError:
        raise WrongCall(
            f"{source.name}: its offset is no time", "Give the answer of GET /connectors/NAME/offsets."
        ) from None


def convert_jdbc_source(conversion: Conversion, source: Connector, sinks: list[Connector]) -> list[Connector]:
    """Returns the sink connectors that it feeds."""
    if (mode := source.word("mode")) not in _MODES:
        raise WrongCall(f"{source.name}: mode is {mode[:40] or 'not set'}", f"Use one of {', '.join(_MODES)}.")
    system, query, fed = conversion.system(source), source.take("query"), list[Connector]()
    tables = [""] if query else _tables(source)
    if len(tables) > 1 and any(not partition for partition, _ in source.offsets):
        raise WrongCall(
            f"{source.name} reads {len(tables)} tables, and --offset is one number", "Give its offsets as a file."
        )
    source.take("batch.max.rows")  # Blocks size themselves.
    transforms = read_transforms(source, conversion.notes, Transforms(), "table")
    if len(tables) > 1 and (transforms.excluded or transforms.masks):
        conversion.steps.append(f"{source.name} hides columns in all its tables. Remove each where `check` finds none.")
    for table in tables:
        reading: Config = {"system": system, **({"query": query} if query else {"table": table})}
        reading |= _following(conversion, source, table, mode)
        service: Config = {**({"kind": "batch"} if mode == "bulk" else {}), "source": reading, "sinks": {}}
        bare = table.rpartition(".")[2]
        origin = Origin(transforms.topic(source.take("topic.prefix") + bare), table=bare)
        takers = {sink.name: sink for sink in sinks if takes(sink, origin.topic)}
        own = {name: read_transforms(sink, conversion.notes, transforms, "table") for name, sink in takers.items()}
        needed = [
            reading.get("serial", ""),
            *reading.get("key", ()),
            *_columns(source, table, "timestamp.column.name", "timestamp.columns.mapping"),
        ]
        hidden = hide(reading, next(iter(own.values())) if len(own) == 1 else transforms, needed)
        for name, sink in takers.items():
            made = table_sink(conversion, sink, own[name], hidden, service, of_changes="timestamp" in reading)
            service["sinks"][as_identifier(name)] = {
                "system": None,
                "table": table_name(sink, own[name], origin),
                **made,
            }
            if query and "timestamp" in reading and "key" in made:
                reading.setdefault("key", made["key"])
        if query and "timestamp" in reading and "key" not in reading:
            reading["key"] = transforms.key or ["id"]
            conversion.differs(source, "which columns of its query are unique. Check source.key")
        service["sinks"] = service["sinks"] or {
            "records": topic_sink(conversion, source, origin.topic, transforms, hidden)
        }
        conversion.add([bare or source.name, table or source.name], service, [source, *takers.values()])
        fed += takers.values()
    if fed:
        conversion.steps.append(
            f"Stop {source.name}, and let its sink connectors finish its topics before they are stopped."
        )
    return fed
