"""A topic config of `kind: batch`: a service that works only while it has a job."""

import posixpath
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ismstream.config.cron import Cron
from ismstream.config.fields import RecordKind
from ismstream.config.format import Format, SourceFormat
from ismstream.config.pgp import Pgp
from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.config.source import PRIVATE_KEYS, Source
from ismstream.config.task import PostTask
from ismstream.config.values import AnyCase, Duration, HandlerName, Identifier, Section, Suffix, Text, target_pattern
from ismstream.model import row_parameters
from ismstream.model.columns import RECORD
from ismstream.model.dates import patterns_in
from ismstream.model.parameters import OF_JOB, as_one_text, check_own_name, used_in
from ismstream.model.suffixes import looks_encrypted, without_pgp

_OF_DEFERRED = (
    "serial", "start_after", "interval", "busy_interval", "guard", "reset", "start_date", "date_column", "date_format",
    "auto_serial", "follow",
)  # fmt: skip
_OF_WATCH = ("marker", "archive", "reject", "due")
_OF_FILES = ("file", "format", "delete", "allow_missing", "settle", "pgp", "watch", *_OF_WATCH)
_CONVERTING = ("record", "format", "handler", "where", "conditions", "columns", "omit", "date_formats")


def source_pattern(name: str) -> str:
    directory, _, last = name.rpartition("/")
    if ".." in name.split("/") or last in ("", ".") or re.search(r"[\x00-\x1f\x7f\\]", name):
        raise ValueError("write a file's name, without .., backslashes or control characters")
    if re.search(r"[*?]", directory):
        raise ValueError("a wildcard may stand in the file's own name, and not in a directory")
    return _with_times(name)


def _with_times(name: str) -> str:
    patterns_in(name)
    return name


def _directory(name: str) -> str:
    target_pattern(f"{name}/file")
    if used_in(name):
        raise ValueError("a directory takes date patterns, such as {yyyyMM}, and no parameter")
    return name


def _pause(value: Any) -> Any:
    return {"true": "10s", "false": None}.get(str(value).lower(), value)


def _one_for_each_table(sinks: dict[Any, Any], kinds: list[Any]) -> dict[Any, Any]:
    """A sink with `tables` stands for a sink for each kind of record, the parents first."""
    found: dict[Any, Any] = {}
    for name, sink in sinks.items():
        if not (isinstance(sink, dict) and isinstance(tables := sink.get("tables"), dict) and tables):
            found[name] = sink
            continue
        shared = {key: value for key, value in sink.items() if key != "tables"}
        for kind in sorted(tables, key=[*kinds, *tables].index):
            own = tables[kind] if isinstance(tables[kind], dict) else {"table": tables[kind] or kind}
            is_named = {"table", "table_handler", "statement", "statement_handler"} & {*shared, *own}
            if f"{name}.{kind}" in sinks:
                raise ValueError(f"{name}.{kind} is the name of a sink and of a table of {name}. Rename that sink")
            found[f"{name}.{kind}"] = {**({} if is_named else {"table": kind}), **shared, **own, "record": kind}
    return found


TimedName = Annotated[Text, AfterValidator(_with_times)]
Directory = Annotated[Text, AfterValidator(_directory)]


class BatchSource(Source):
    serial: Text = RECORD
    """The column in which a job numbers its records. It cannot be set."""
    table: TimedName | None = None
    file: Annotated[Text, AfterValidator(source_pattern)] | None = None
    """The name of the files to read. `*` and `?` may stand in its last part."""
    format: SourceFormat | None = None
    """How the files are read, if not by their suffix."""
    delete: bool = False
    """Deletes the files once the job has done everything else."""
    allow_missing: bool = False
    """A job that finds no file succeeds."""
    settle: Duration = 5.0
    """How long a file must be unchanged before it is read."""
    pgp: Pgp | None = None
    """Decrypts each file, verifies its signature, or both."""
    watch: Annotated[Annotated[Duration, Field(gt=0)] | None, BeforeValidator(_pause)] = None
    """Looks for new files this often, and makes a job of each. `true` is 10 seconds."""
    marker: Suffix | None = None
    """A file has arrived once there is another under its name with this ending, such as `.done`."""
    archive: Directory | None = None
    """The directory of the same system to which a file is moved after the post tasks."""
    reject: Directory | None = None
    """The directory of the same system to which a damaged file is moved, with the reason beside it."""
    due: Cron | None = None
    """Five cron fields that say by when a file must have come, in `timezone`."""

    def check(self) -> None:
        if idle := self.given(*_OF_DEFERRED):
            raise ValueError(f"{idle[0]} has no effect with kind: batch. Remove it")
        if self.table and self.table_handler:
            raise ValueError("give table or table_handler, not both")
        if not self.reads_files and (idle := self.given(*_OF_FILES)):
            raise ValueError(f"{idle[0]} has no effect with a table or a query. Remove it")
        if self.watch:
            self._check_watch()
        elif idle := self.given(*_OF_WATCH):
            raise ValueError(f"{idle[0]} has no effect without watch. Add watch: 10s")

    def _check_watch(self) -> None:
        if not self.file:
            raise ValueError('watch needs the name of the files. Add file, such as file: "orders_*.csv"')
        if patterns_in(self.file) or used_in(self.file):
            raise ValueError("watch takes each file whenever it comes. Write * for the date or the parameter in `file`")
        if self.given("allow_missing"):
            raise ValueError("allow_missing has no effect with watch. Remove it")
        if self.archive and self.delete:
            raise ValueError("give archive or delete, not both")
        watched = posixpath.normpath(posixpath.dirname(self.file) or ".")
        for key, directory in {"archive": self.archive, "reject": self.reject}.items():
            if directory and posixpath.normpath(directory) == watched:
                raise ValueError(f"{key} is the directory that is watched. Name another")

    @property
    def kinds(self) -> dict[str, RecordKind]:
        return (self.format and self.format.records) or {}

    @property
    def reads_files(self) -> bool:
        return not (self.table or self.table_handler or self.query)

    def inner_name(self, name: str) -> str:
        """Of the file once it is decrypted."""
        return without_pgp(name) if self.pgp else name


class BatchSink(Sink):
    """Without a table, a statement or a topic it writes files, by default under their source's names."""

    table: TimedName | None = None
    record: Text | None = None
    """The one kind of the source's `records` that this sink takes."""
    tables: "dict[Text, BatchSink] | None" = None
    """A table for each kind of record, with the keys that differ. Each becomes the sink `SINK.KIND`."""

    @property
    def record_kind(self) -> str | None:
        return self.record

    @property
    def mapping(self) -> list[object]:
        return [*super().mapping, *[self.record] * bool(self.record)]

    def check_file(self) -> None:
        if self.if_exists == "append" and (self.given("format") or Format.by_suffix(self.file or "")):
            self.file_format.check_append()

    @property
    def writes_file(self) -> bool:
        return super().writes_file or not (
            self.target or self.topic or self.table or self.table_handler or self.has_statement
        )


class JobTask(PostTask):
    known: ClassVar[tuple[str, ...] | None] = None

    each_attempt: bool = False
    """Runs a pre task again at each retry, until all is delivered."""

    @model_validator(mode="after")
    def _once_for_the_job(self) -> Self:
        if idle := self.given("when", "afterwards"):
            raise ValueError(f"{idle[0]} has no effect with kind: batch. Remove it")
        return self

    @property
    def in_commit(self) -> bool:
        return False


class Timeouts(Section):
    job: Duration = Field(default=7200.0, gt=0)
    """How long a whole job may take."""
    read: Duration = Field(default=60.0, gt=0)
    """How long reading one block may take."""


class BatchService(Service):
    kind: Annotated[Literal["deferred", "batch"], AnyCase] = "batch"
    """`batch` makes a service that works only while it has a job."""
    source: BatchSource
    """The files, table or query that a job reads."""
    sinks: dict[Identifier, BatchSink] = Field(min_length=1)  # type: ignore[assignment]
    """Where a job's rows or files go, each under a name of your choice."""
    pre_tasks: list[JobTask] = Field(default_factory=list, max_length=100)
    """Tasks that run before a job reads its source."""
    post_tasks: list[JobTask] = Field(default_factory=list, max_length=100)  # type: ignore[assignment]
    """Tasks that run once a job has delivered everything."""
    parameters: dict[Annotated[str, AfterValidator(check_own_name)], Annotated[str, BeforeValidator(as_one_text)]] = (
        Field(default_factory=dict)
    )
    """Default values for the job's `#NAME#` parameters."""
    parameter_handler: HandlerName | None = None
    """A Python function that changes the parameters before each stage of a job."""
    timeouts: Timeouts = Timeouts()
    """How long a job and each of its reads may take."""
    schedule: Cron | None = None
    """Five cron fields that say when a job is requested, or when `watch` looks, in `source.timezone`."""
    agent: Text | None = None
    """The entry of `agents` that transfers the files."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        return isinstance(value, dict) and str(value.get("kind")).strip().lower() == "batch"

    @model_validator(mode="before")
    @classmethod
    def _with_tables_as_sinks(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(value.get("sinks"), dict)):
            return value
        kinds: Any = value
        for key in ("source", "format", "records"):
            kinds = kinds.get(key) if isinstance(kinds, dict) else None
        return {**value, "sinks": _one_for_each_table(value["sinks"], list(kinds) if isinstance(kinds, dict) else [])}

    @property
    def row_parameters(self) -> set[str]:
        """Those that the sinks' expressions use, and that therefore travel with each row."""
        known = {*OF_JOB, *self.parameters, *(self.source.format.header_names if self.source.format else ())}
        texts = (text for sink in self.sinks.values() for some in sink.expressions.values() for text in some)
        return {name for text in texts for name in row_parameters.used_by(text, known)}

    @property
    def is_direct(self) -> bool:
        plain = all(sink.writes_file and not sink.given(*_CONVERTING) for sink in self.sinks.values())
        return self.source.reads_files and self.source.format is None and plain and not self.source.given(*PRIVATE_KEYS)

    @property
    def needs_kafka(self) -> bool:
        return not self.is_direct or any(task.topic for task in (*self.pre_tasks, *self.post_tasks))

    @property
    def lanes(self) -> list[tuple[str, ...]]:
        return [] if self.is_direct else super().lanes

    @property
    def block_tasks(self) -> list[PostTask]:
        return []

    @property
    def file_sinks(self) -> dict[str, BatchSink]:
        return {name: sink for name, sink in self.sinks.items() if sink.writes_file}

    def target_format(self, sink: str, name: str) -> Format:
        """The sink's own, else that of the name's suffix, else the source's. Raises ValueError."""
        config = self.sinks[sink]
        name = config.inner_name(name)
        inherited = None if looks_encrypted(name) else self.source.format
        own = config.format if config.given("format") else Format.by_suffix(name) or inherited
        layout = Format.for_file(name, own)
        layout.check_writable()
        if config.if_exists == "append":
            layout.check_append()
        return layout
