"""Makes services that read a JDBC sink connector's topics, from the offsets of its consumer group."""

import re

from ismstream.config.writing import as_identifier
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import as_globs, for_python
from ismstream.operations.connect.result import Config, Conversion, hide
from ismstream.operations.connect.sinks import (
    ANY_TABLE,
    Origin,
    record_format,
    table_name,
    table_names,
    table_sink,
    with_placeholders,
)
from ismstream.operations.connect.transforms import Transforms, read_transforms


def topics_of(sink: Connector) -> list[str]:
    """As `source.topic` takes them."""
    if topics := sink.names("topics"):
        return topics
    if not (expression := sink.take("topics.regex")):
        raise WrongCall(f"{sink.name} has no topics", "Add `topics` or `topics.regex`.")
    is_narrower = re.search(r"\\w|\[\^", expression)  # than a *, which takes a dot too
    return (not is_narrower and as_globs(expression)) or [f"^{for_python(expression).removeprefix('^')}"]


def _origin(topic: str) -> Origin:
    parts = topic.replace("*", ANY_TABLE).split(".")
    schema = parts[-2] if len(parts) > 2 else ""
    return Origin(".".join(parts), schema, schema, parts[-1])


def convert_sink_alone(
    conversion: Conversion, sink: Connector, before: Transforms | None = None, source: Connector | None = None
) -> list[str]:
    """`before` says what the records are, where their source connector is known. Returns the services' names."""
    kinds = [sink.settings.get(f"transforms.{alias}.type", "") for alias in sink.names("transforms")]
    if before is None:
        unwraps = any(kind.endswith(("ExtractNewRecordState", "UnwrapFromEnvelope")) for kind in kinds)
        before = Transforms(has_envelope=unwraps or sink.is_debezium)
        if sink.is_debezium:
            conversion.steps.append(
                f"If the records of {sink.name} are not in Debezium's envelope, write format: json."
            )
    transforms, form = read_transforms(sink, conversion.notes, before, "topic"), record_format(conversion, sink)
    topics, names = topics_of(sink), []
    for topic in topics:
        # A table is the last part of its topic's name, so no other part can differ within a pattern.
        is_plain = "^" not in topic and "*" not in topic.removesuffix(".*")
        is_plain &= not (before.has_envelope and "*" in topic and topic.count(".") < 2)
        if not is_plain and ANY_TABLE in table_name(sink, transforms, _origin(topic.replace("^", "*"))):
            conversion.differs(
                sink, f"the names of the tables for {topic}. List its topics, or check the sink's `table`"
            )
    for own in [topics] if before.has_envelope else [[topic] for topic in topics]:
        reading: Config = {"topic": own if own[1:] else own[0], "format": "debezium" if before.has_envelope else form}
        reading["group"] = sink.take("consumer.override.group.id", default=f"connect-{sink.name}")
        reading |= {"start_after": "latest"} if sink.word("consumer.override.auto.offset.reset") == "latest" else {}
        if key_form := _key_format(sink):
            reading["key_format"] = key_form
        if source and before.has_envelope and source.word("decimal.handling.mode") == "string":
            reading["decimals"] = "string"
        service: Config = {"source": reading}
        made = table_sink(
            conversion,
            sink,
            transforms,
            hide(reading, transforms, transforms.key),
            service,
            of_changes=before.has_envelope,
        )
        origins = [_origin("*" if topic.startswith("^") else topic) for topic in own]
        if before.has_envelope:
            made |= table_names(
                sink,
                transforms,
                origins,
                "public" if not source or source.dialect == "postgresql" else origins[0].schema,
            )
            is_postgresql = conversion.systems[made["system"]]["url"].startswith("postgresql")
            made |= {"schema": "public"} if is_postgresql and "." not in made.get("table", "") else {}
        else:
            made = {"system": None, "table": with_placeholders(table_name(sink, transforms, origins[0])), **made}
        service["sinks"] = {as_identifier(sink.name): made}
        name = sink.name + "_rest" * bool(source) + f"_{origins[0].table}" * (len(own) < len(topics))
        names.append(conversion.add([name], service, [sink]))
    if source is None:
        conversion.steps.append(f"Stop {sink.name}. `kafka` in ismstream.yaml must name its cluster.")
    return names


def _key_format(sink: Connector) -> str | None:
    converter = sink.settings.get("key.converter", "").rpartition(".")[2]
    return {
        "StringConverter": "text",
        **dict.fromkeys(("LongConverter", "IntegerConverter", "ShortConverter"), "integer"),
    }.get(converter)
