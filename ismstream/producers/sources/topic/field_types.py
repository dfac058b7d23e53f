"""The types of the fields of JSON without a schema: from the topic config, from a target, or from the values."""

import re
from functools import partial
from typing import Any

from ismstream.config.log import LogSink, table_place
from ismstream.config.sink import Sink
from ismstream.config.topic import TopicSource
from ismstream.databases.schema import Table
from ismstream.kafka.records.plain_json import UNKNOWN, declared, inferred, of_debezium
from ismstream.kafka.records.values import Reasons, Typed
from ismstream.model.columns import ColumnType, match_name
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import TableInfo
from ismstream.model.type_names import read_type
from ismstream.producers.privacy import Privacy
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.topic.columns import Untyped
from ismstream.producers.sources.topic.position import Shape


class FieldTypes:
    """It asks a target once for each field."""

    def __init__(self, context: SourceContext, config: TopicSource) -> None:
        self.declared = {name: read_type(text) for name, text in config.columns.items()}
        self._context = context
        self._config = config
        self._privacy = Privacy(config)
        self._in_targets: dict[tuple[str, str], ColumnType | None] = {}

    def maker(self, info: TableInfo, shape: Shape) -> Untyped:
        return partial(self._of_change if self._config.has_changes else self._of_row, info, shape)

    def _of_row(self, info: TableInfo, shape: Shape, name: str, values: list[Any], reasons: Reasons) -> Typed:
        if name in self.declared:
            return declared(values, self.declared[name], reasons)
        known = shape.columns.get(name, UNKNOWN)
        if known.kind not in ("any", "text", "json", "boolean", "integer", "decimal"):  # It has had a schema.
            return declared(values, known, reasons)
        column = inferred(list(values), known, reasons)
        if reasons and (target := self._in_target(info, name)) and target.kind in ("text", "json"):
            reasons.clear()
            return inferred(values, ColumnType(target.kind), reasons)
        reasons |= {row: f"{why}. If both are right, give it a type in source.columns" for row, why in reasons.items()}
        return column

    def _of_change(self, info: TableInfo, shape: Shape, name: str, values: list[Any], reasons: Reasons) -> Typed:
        if name not in self.declared and self._privacy.makes_text(info, name):
            raise Misconfigured(
                f"the records of {info.label} have no schema, and a target has only the masked form of {name}, so a "
                "date cannot be told from a number, nor a decimal from a text",
                f"Give {name} its type in source.columns.",
            )
        if type_ := self.declared.get(name) or self._in_target(info, name):
            as_strings, given = self._config.decimals == "string", [one for one in values if one is not None]
            is_unsaid = type_.kind == "decimal" and not self._config.given("decimals")
            if is_unsaid and given and all(isinstance(one, str) and one.isdecimal() for one in given):
                raise Misconfigured(
                    f"the decimals in {info.label}.{name} may be digits or Base64",
                    "Set source.decimals to Debezium's decimal.handling.mode: string or precise.",
                )
            return of_debezium(values, type_, reasons, connector=shape.origin[0], as_strings=as_strings)
        if any(_copy_of(name, sink) and sink.new_columns != "ignore" for sink in self._sinks(info)):
            raise Misconfigured(
                f"the records of {info.label} have no schema and no target has {name}, so a date cannot be told from "
                "a number, nor a decimal from a text",
                "Make the target's table with the source's types, list the types in source.columns, or have Debezium "
                "write with value.converter.schemas.enable=true.",
            )
        return inferred(values, shape.columns.get(name, UNKNOWN), reasons)

    def _sinks(self, info: TableInfo) -> list[Sink]:
        return [
            one.for_table(info) if isinstance(one, LogSink) else one for one in self._context.service.sinks.values()
        ]

    def _in_target(self, info: TableInfo, name: str) -> ColumnType | None:
        if (info.label, name) not in self._in_targets:
            copies = ((sink, _copy_of(name, sink)) for sink in self._sinks(info) if sink.writes_table)
            columns = (table.column(copy) for sink, copy in copies if copy and (table := self._table(sink, info)))
            self._in_targets[info.label, name] = next((one.type for one in columns if one), None)
        return self._in_targets[info.label, name]

    def _table(self, sink: Any, info: TableInfo) -> Table | None:
        system = self._context.project.settings.database(sink.system)
        if self._config.has_changes:
            name = ".".join(filter(None, table_place(sink, info, has_schemas=system.traits.has_schemas)))
        else:
            name = re.sub("#TABLE_NAME#", lambda _: info.name, sink.table or "")
        if not name or (database := self._context.databases.get(sink.system, system)).is_missing:
            return None
        with database.session() as session:
            return session.find_table(name)


def _copy_of(name: str, sink: Sink) -> str | None:
    """The column to which a sink copies a field as it is."""
    return next((target for target, text in sink.written([name]).items() if match_name(text.strip('"'), [name])), None)
