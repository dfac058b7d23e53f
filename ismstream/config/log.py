"""A topic config whose source is a database's log."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ismstream.config.format import Format
from ismstream.config.service import Service, seconds_between_blocks
from ismstream.config.sink import FILE_ONLY, TABLE_ONLY, Sink
from ismstream.config.source import PRIVATE_KEYS, Source
from ismstream.config.topic_names import OF_TABLE, fill_topic
from ismstream.config.values import AnyCase, Duration, Identifier, Listed, Size, Text
from ismstream.model.columns import SERIAL, match_name
from ismstream.model.parameters import OF_BLOCK, check_known, used_in
from ismstream.model.table_changes import TableInfo

_SOURCE_KEYS = {
    "follow", "system", "tables", "exclude", "initial_load", "slot", "publication", "max_transaction_size",
    "fetch_count", "interval", "timezone", "accept_missed_cascades", "start_after", "wait_for", *PRIVATE_KEYS,
}  # fmt: skip


def _slot(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,63}", name):
        raise ValueError(f"'{name}' is not a slot's name, which holds a-z, 0-9 and _, 63 at most")
    return name


def _place(text: str) -> str:
    if not re.fullmatch(r"slot|\S+\.\d{1,9}:\d{1,12}", text):
        raise ValueError(f"'{text}' is neither slot nor a place such as binlog.000042:157")
    return text


def named(pattern: str, schema: str, table: str) -> str:
    """In one pass, so that a name is never read for placeholders."""
    return re.sub(
        "#(TABLE|SCHEMA)_NAME#", lambda found: table if found[1].upper() == "TABLE" else schema, pattern, flags=re.I
    )


def matches(patterns: Iterable[str], schema: str, table: str, default_schema: str) -> bool:
    """A pattern without a schema is for the default one. Letter case does not count."""

    def fits(pattern: str) -> bool:
        place, name = pattern.split(".", 1) if "." in pattern else (default_schema, pattern)
        pairs = ((schema, place), (table, name))
        return all(fnmatchcase(own.casefold(), part.strip('"').casefold().replace("[", "[[]")) for own, part in pairs)

    return any(map(fits, patterns))


class LogSource(Source):
    follow: Annotated[Literal["log"], AnyCase]  # type: ignore[assignment]
    """Reads the database's own log. Of the other keys, `system`, `timezone`, `omit`, `mask` and `mask_key` apply."""
    serial: Text = SERIAL
    """The column in which the producer numbers the changes. It cannot be set."""
    tables: Annotated[tuple[Text, ...], Listed] = Field(default=("*",), min_length=1)
    """The tables to follow, as `table` or `schema.table` with `*` and `?`. Without it, all of the default schema."""
    exclude: Annotated[tuple[Text, ...], Listed] = ()
    """Patterns of tables to leave out."""
    initial_load: bool = True
    """Delivers the rows that are there at the start. With `false`, only changes from then on."""
    start_after: Annotated[Text, AfterValidator(_place)] | None = None  # type: ignore[assignment]
    """Goes on where another reader has stopped, without a load: `slot` on PostgreSQL, `FILE:POSITION` on MySQL."""
    wait_for: Annotated[tuple[Identifier, ...], Listed] = ()
    """Services that must have delivered all that their sources have, before a new task begins."""
    accept_missed_cascades: Annotated[tuple[Text, ...], Listed] = ()
    """MySQL, MariaDB: patterns of tables that are followed although a sink cannot repeat their cascades."""
    slot: Annotated[Text, AfterValidator(_slot)] | None = None
    """PostgreSQL: the slot, if not one named after the prefix and the service. A task keeps its first."""
    publication: Annotated[Text, Field(max_length=63)] | None = None
    """PostgreSQL: the publication, if it is not named like the slot. A task keeps the one that it began with."""
    max_transaction_size: Size = Field(default=64 * 2**20, ge=2**10, le=512 * 2**20)
    """The bytes of a transaction's changes beyond which it is split into several blocks, up to `512MB`."""
    fetch_count: int = Field(default=10_000, ge=1, le=1_000_000)
    """The changes after which a block ends with its transaction. Without it, blocks size themselves."""
    interval: Duration = Field(default=0.001, ge=0.001)
    """The pause after a block that has caught up. It is 5 s where a sink writes a file for each block."""

    @property
    def is_log(self) -> bool:
        return True

    def check(self) -> None:
        if idle := sorted(self.model_fields_set - _SOURCE_KEYS):
            remedy = "Write tables: [...]" if idle[0] == "table" else "Remove it"
            raise ValueError(f"{idle[0]} has no effect with follow: log. {remedy}")
        if self.start_after not in (None, "slot") and self.given("initial_load") and self.initial_load:
            raise ValueError("start_after goes on without a load. Remove it or initial_load")


class LogFormat(Format):
    settings: ClassVar[dict[str, tuple[str, ...]]] = {**Format.settings, "debezium": ("schemas",)}

    type: Annotated[  # type: ignore[assignment]
        Literal["csv", "delimited", "fixed", "jsonl", "avro", "parquet", "json", "raw", "debezium"], AnyCase
    ]
    """The kind of file or record. `json`, `raw` and `debezium` are for topics."""
    schemas: bool | None = None
    """Debezium's envelope as JSON, with or without its schema. Unless it is given, a schema registry means Avro."""


class TableKeys(Sink):
    """A sink's keys for one table."""

    format: LogFormat = LogFormat(type="avro")
    """The layout of the file or of the topic's records. A word is short for `type`."""
    target_schema: Text | None = Field(default=None, alias="schema")
    """The schema of the target's tables, or on MySQL their database."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        beside = "a source of changes"
        self._refuse(("table_handler", "statement", "statement_handler", "target", "options"), beside)
        if self.given("operation") and self.operation.name not in ("insert", "upsert"):
            raise ValueError("the source says each change's operation. Write upsert, or insert to keep a history")
        if "{" in (self.table or ""):
            raise ValueError(f"a date pattern has no effect with {beside}. Remove it")
        check_known(used_in(self.table or ""), OF_TABLE)
        return self

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        """Without a key of its own it has the source's."""
        return self._check_columns()

    @property
    def has_fixed_columns(self) -> bool:
        return False

    @property
    def tells_operations(self) -> bool:
        return True

    @property
    def is_mirror(self) -> bool:
        return self.writes_table and not self.keeps_history

    @property
    def keeps_history(self) -> bool:
        return bool(self.given("operation")) and self.operation.name == "insert"

    @property
    def mapping(self) -> list[object]:
        return [*super().mapping, self.key]

    def check_whole(self) -> None:
        """With the keys that a table takes from its sink."""
        self.check_records()
        if self.topic:
            self._refuse(("system", "target_schema", "operation", *TABLE_ONLY, *FILE_ONLY), "a topic sink")
            if self.format.type not in ("avro", "json", "raw", "debezium") or self.format.compression:
                raise ValueError("a topic's format is avro, json, raw or debezium")
        elif self.system is None:
            raise ValueError("say where to write: give a system, with a file if it is no database, or a topic")
        elif self.writes_file:
            self._refuse((*TABLE_ONLY, "target_schema", "operation", "key"), "a file")
            if self.format.type == "debezium":
                raise ValueError("debezium is a format for topics. A file has each change's operation in any format")
            check_known(used_in(self.file or "") | self.file_format.parameters, (*OF_BLOCK, *OF_TABLE))
            if self.if_exists == "append":
                self.file_format.check_append()
            self.check_append()
        else:
            self._refuse((*FILE_ONLY, "format"), "a table")


class LogSink(TableKeys):
    """Where the changes of every table go. With only a `system`, each table is mirrored under its name."""

    tables: dict[Text, TableKeys] = Field(default_factory=dict)
    """For a table, the keys that differ from the sink's."""

    @model_validator(mode="after")
    def _each_table(self) -> Self:
        self.check_whole()
        for name, own in self.tables.items():
            try:
                own._refuse(("system", "errors", "permissions", "transfer_mode"), "one table of a sink")
                if (merged := self._merged(own)).kind != self.kind:
                    raise ValueError(f"the sink writes to a {self.kind}. Add a sink for a {merged.kind}")
                merged.check_whole()
            except ValueError as error:
                raise ValueError(f"tables.{name}: {error}") from None
        return self

    def _merged(self, own: TableKeys) -> TableKeys:
        return self.model_copy(update={"tables": {}} | {name: getattr(own, name) for name in own.model_fields_set})

    def entry_for(self, table: TableInfo) -> str | None:
        return match_name(f"{table.schema}.{table.name}", self.tables) or match_name(table.label, self.tables)

    def for_table(self, table: TableInfo) -> TableKeys:
        entry = self.entry_for(table)
        return self._merged(self.tables[entry] if entry else TableKeys())

    @property
    def variants(self) -> list[TableKeys]:
        return [self._merged(own) for own in (TableKeys(), *self.tables.values())]

    @property
    def destination(self) -> str:
        is_named = self.topic or self.table or self.writes_file
        return super().destination if is_named else f"{self.system}: {self.target_schema or 'all'} tables"

    @property
    def mapping(self) -> list[object]:
        return [*super().mapping, {name: own.mapping for name, own in self.tables.items() if any(own.mapping)}]


class LogService(Service):
    source: LogSource
    """A database's log."""
    sinks: dict[Identifier, LogSink] = Field(min_length=1)  # type: ignore[assignment]
    """Where the changes go, each under a name of your choice."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        source = value.get("source") if isinstance(value, dict) else None
        return isinstance(source, dict) and str(source.get("follow")).strip().lower() == "log"

    @property
    def sizes_blocks(self) -> bool:
        return not self.source.given("fetch_count")

    @property
    def interval(self) -> float:
        return seconds_between_blocks(self.source, (one for sink in self.sinks.values() for one in sink.variants))


def table_place(config: TableKeys, table: TableInfo, *, has_schemas: bool) -> tuple[str | None, str]:
    """The schema and the name of a table's mirror. No schema is the target's default one."""
    schema, dot, name = (config.table or "#TABLE_NAME#").partition(".")
    if dot:
        return named(schema.strip('"`'), table.schema, table.name), named(name.strip('"`'), table.schema, table.name)
    kept = table.schema if has_schemas and not table.in_default_schema else None
    return config.target_schema or kept, named(schema.strip('"`'), table.schema, table.name)


def topic_name(config: TableKeys, table: TableInfo) -> str:
    return fill_topic(
        str(config.topic), {"TABLE_NAME": table.name, "SCHEMA_NAME": table.schema, "SRC_TABLE_NAME": table.label}
    )
