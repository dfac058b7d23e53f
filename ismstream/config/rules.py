"""The rules that hold between the sections of a topic config, and between it and the systems."""

import stat
from collections.abc import Collection, Iterable, Iterator, Mapping

from ismstream.config.document import Place
from ismstream.config.format import Format
from ismstream.config.project import Settings
from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.config.source import Source
from ismstream.config.task import PostTask
from ismstream.config.topic import TopicSource
from ismstream.config.topic_names import is_own_topic
from ismstream.model import sqltext
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import OF_JOB, OF_TASK, check_known, used_in

_NEED_EARLIER_ROWS = {"update", "update_ignore", "delete"}
_AFTERWARDS = "Set afterwards: true, and it runs after the commit, at least once"
Findings = Iterator[tuple[Place, str]]


def check_service(service: Service, settings: Settings) -> Findings:
    tasks = {("post_tasks", at): task for at, task in enumerate(service.post_tasks)}
    if wrong := list(check_kinds(service, settings, tasks, reads_files=False)):
        yield from wrong
        return
    if isinstance(source := service.source, TopicSource):
        yield from _check_topic_source(source, service, settings)
    if service.source.query or service.source.reset.query:
        yield from _check_queries(service.source, settings.database(service.source.system).dialect)
    if service.source.auto_serial and not settings.database(service.source.system).traits.numbers_rows:
        yield ("source", "auto_serial"), "this needs PostgreSQL, MySQL or SQLite. Fill the serial from a sequence"
    if service.parallel and len(service.sinks) > 1:
        yield ("parallel",), "parallel mode allows one sink. Remove parallel, or make a service for each sink"
    if service.partitions < service.workers:
        yield (
            ("topic", "partitions"),
            f"{service.workers} workers need as many partitions. Raise it or remove it",
        )
    yield from check_sinks(service, settings, service.sinks)
    yield from check_placeholders(service, OF_TASK)
    for place, task in tasks.items():
        yield from (((*place, *inner), text) for inner, text in _check_task(task, service, settings))


def _check_topic_source(source: TopicSource, service: Service, settings: Settings) -> Findings:
    if source.system and not settings.cluster(source.system):
        yield ("source", "system"), f"{source.system} is no Kafka cluster. Write its address like kafka://host:9092"
    for name, sink in service.sinks.items():
        if sink.topic in source.names and not source.system:
            yield ("sinks", name, "topic"), "this is the source's own topic. Name another"


def check_placeholders(service: Service, known: Collection[str]) -> Findings:
    """Where nothing fills one, it would be stored as it stands."""
    source, of_job = service.source, service.kind == "batch"
    names: dict[Place, str | None] = {("source", "table"): None if of_job else source.table}
    names["source", "guard", "table"] = (source.guard.table or "").replace("#TABLE_NAME#", "")
    for name, sink in service.sinks.items():
        names["sinks", name, "table"] = None if of_job else (sink.table or "").replace("#TABLE_NAME#", "")
        if source.has_changes:  # Its own model knows its placeholders.
            del names["sinks", name, "table"]
        names["sinks", name, "errors"] = sink.errors.table if sink.errors else None
        groups = {"columns": sink.columns, "validate": sink.conditions, "errors": sink.errors and sink.errors.columns}
        groups["headers"] = sink.headers
        expressions = [
            *((key, getattr(sink, key)) for key in ("where", "value", "partition", "time")),
            *((key, text) for key, one in groups.items() for text in (one or {}).values()),
        ]
        for key, text in (one for one in expressions if not of_job or one[0] in ("validate", "errors")):
            if used := [one for one in sorted(used_in(text or "")) if one in known or f"#{one}#" in str(text)]:
                yield (
                    ("sinks", name, key),
                    f"#{used[0]}# is not filled in an expression. Select it in the source's query, or use a statement "
                    f"or a task. For the text itself, write '#' || '{used[0]}#'",
                )
    for place, table in names.items():
        if used := sorted(used_in(table or "")):
            yield place, f"#{used[0]}# is not filled in this table's name. Use a date pattern such as {{yyyyMM}}"


def check_sinks(service: Service, settings: Settings, names: Iterable[str]) -> Findings:
    if settings.kafka is None and (service.topic.replication or 1) > 1:
        yield ("topic", "replication"), "kafka: local is one broker. Remove replication, or name a cluster"
    systems = {str(sink.system): settings.database(sink.system) for sink in service.sinks.values() if sink.writes_table}
    files = {system.address: name for name, system in systems.items() if system.traits.is_file}
    if service.commit.two_phase and len(files) > 1:
        yield (
            ("sinks",),
            f"{' and '.join(files.values())} cannot commit together, because SQLite cannot prepare a "
            "transaction. Keep one SQLite file among the targets, or set commit: {two_phase: false}",
        )
    hidden = [*service.source.omit, *(name for name, mask in service.source.mask.items() if mask.method != "hash")]
    for name, sink in service.sinks.items():
        for column in sink.key if sink.writes_table else ():
            if (sink.columns or {}).get(column, column).casefold() in map(str.casefold, hidden):
                yield ("sinks", name, "key"), f"without its values {column} tells no row from another. Mask it by hash"
    checks = {"table": _check_table, "file": _check_file, "topic": _check_topic}
    for name in names:
        if check := checks.get(service.sinks[name].kind):
            yield from ((("sinks", name, *place), text) for place, text in check(name, service, settings))


def check_shared_files(services: Mapping[str, Service], settings: Settings) -> Iterator[tuple[str, Place, str]]:
    """Two sinks with one file would write over each other's rows. Each finding comes with its service."""
    writers: dict[tuple[str, str], tuple[str, str]] = {}
    for name, service in services.items():
        table = service.source.table or name
        for sink, config in service.sinks.items():
            if config.file and service.kind == "deferred" and settings.is_store(str(config.system)):
                file = config.file.replace("#SERVICE_ID#", name).replace("#SRC_TABLE_NAME#", table)
                first = writers.setdefault((settings.store(config.system).addresses[0].key, file), (name, sink))
                if first != (name, sink):
                    text = f"the sink {first[1]} of {first[0]} writes this file too. Give each its own"
                    yield name, ("sinks", sink, "file"), text


def check_kinds(
    service: Service, settings: Settings, tasks: Mapping[tuple[str, int], PostTask], *, reads_files: bool
) -> Findings:
    users: list[tuple[Place, str | None, bool]] = [
        (("source",), service.source.system, reads_files)
    ] * service.source.reads_database
    users += [
        (("sinks", name), sink.system, sink.writes_file) for name, sink in service.sinks.items() if not sink.target
    ]
    users = [] if service.given("agent") else users
    users += [(place, task.system, not task.is_sql) for place, task in tasks.items()]
    for place, system, needs_store in users:
        if settings.cluster(system):
            yield (*place, "system"), f"{system} is a Kafka cluster, which only a source with `topic` can name"
        elif system and settings.is_store(system) != needs_store:
            kinds = "is a database, and this needs a folder or a server" if needs_store else "is not a database"
            other = (
                "Give it a table, or name" if needs_store and service.kind == "batch" and place not in tasks else "Name"
            )
            yield (*place, "system"), f"{system} {kinds}. {other} another system"


def _check_file(name: str, service: Service, settings: Settings) -> Findings:
    sink = service.sinks[name]
    if sink.if_exists == "append" and service.parallel and service.parallel.checkpoint == 0:
        yield ("if_exists",), "append needs the blocks in order. Set parallel.checkpoint to 1, 2 or 3"
    yield from check_store(sink, sink.file_format, settings)


def check_store(sink: Sink, layout: Format | None, settings: Settings) -> Findings:
    system = sink.overriding(settings.store(sink.system))
    schemes = {address.scheme for address in system.addresses}
    permissions = system.permissions
    if sink.if_exists == "append" and permissions is not None and not permissions & stat.S_IWUSR:
        yield ("if_exists",), f"a file with permissions {permissions:03o} takes no more rows. Let its owner write"
    if sink.if_exists == "append" and not system.rename:
        yield ("if_exists",), f"append needs a rename, and {sink.system} has rename: false. Name a file for each block"
    if sink.transfer_mode and not schemes & {"ftp", "ftps"}:
        yield ("transfer_mode",), "this is for FTP. Remove it"
    if layout is None:
        return
    is_wrapped = layout.compression in ("gzip", "zip") or sink.pgp
    is_binary = is_wrapped or layout.has_packed or layout.type in ("avro", "parquet")
    if system.transfer_mode == "ascii" and (is_binary or not "a\n".encode(layout.encoding).endswith(b"a\n")):
        yield ("format",), "ascii mode would damage such a file. Set transfer_mode: binary on this sink"


def _check_task(task: PostTask, service: Service, settings: Settings) -> Findings:
    yield from check_task_system(task, service, settings, OF_TASK)
    sinks = [sink for name, sink in service.sinks.items() if task.sink in (None, name)]
    if "TGT_FILE_NAME" in task.parameters and sinks and not any(sink.writes_file for sink in sinks):
        yield (task.kind,), "#TGT_FILE_NAME# needs a sink that writes a file"
    if task.when == "end_reached" and service.source.reset.when == "none":
        yield ("when",), "without a reset no end is reached. Add source.reset, or remove when"
    if task.in_commit and (why := _cannot_join(task, service, settings)):
        yield (task.kind,), f"it cannot join the block's commit: {why}. {_AFTERWARDS}"


def check_task_system(task: PostTask, service: Service, settings: Settings, known: Collection[str] | None) -> Findings:
    """Without `known`, any parameter may be used."""
    if task.sink and task.sink not in service.sinks:
        yield ("sink",), f"there is no such sink. The sinks are {', '.join(service.sinks)}"
    if task.command and task.system and {one.scheme for one in settings.store(task.system).addresses} - {"ssh", "sftp"}:
        yield ("system",), "a command runs on an ssh:// or sftp:// system. Without a system it runs on this host"
    if task.is_sql:
        dialect = settings.database(task.system).dialect
        try:
            if task.procedure and settings.database(task.system).traits.is_file:
                raise ValueError("SQLite has no stored procedures. Use sql")
            used = sqltext.placeholders(task.statement(dialect), dialect)
            check_known(used, known or used)
            sqltext.bind(task.statement(dialect), dialect, dict.fromkeys(known or OF_JOB, "name"))
        except (ValueError, Misconfigured) as error:
            yield (task.kind,), str(error)


def _cannot_join(task: PostTask, service: Service, settings: Settings) -> str | None:
    system = settings.database(task.system)
    try:
        sqltext.check_statement(task.statement(system.dialect), system.dialect)
    except ValueError as error:
        return f"it might end the transaction. To join, {error}"
    if len(service.lanes) > 1:
        return "with two_phase: false each sink has a commit of its own"
    names = [sink.system for sink in service.sinks.values() if sink.writes_table]
    if service.parallel and system.identity not in [settings.database(name).identity for name in names]:
        return "parallel mode commits to the sink's target alone"
    for name in [*names, *(other.system for other in service.post_tasks if other.in_commit)]:
        other = settings.database(name)
        if system.traits.is_file and other.traits.is_file and system.identity != other.identity:
            return f"{task.system} and {name} are both SQLite, which cannot prepare a transaction"
    return None


def _check_topic(name: str, service: Service, settings: Settings) -> Findings:
    topic = str(service.sinks[name].topic)
    if service.parallel:
        yield ("topic",), "a topic takes one block at a time. Remove parallel"
    if (first := next(other for other, sink in service.sinks.items() if sink.topic == topic)) != name:
        yield ("topic",), f"the sink {first} writes to this topic too. Give each its own"
    if is_own_topic(settings.prefix, topic):
        yield ("topic",), "names of this form are those of ismstream's own topics. Choose another"


def _check_table(name: str, service: Service, settings: Settings) -> Findings:
    sink, source = service.sinks[name], service.source
    system = settings.database(sink.system)
    same_database = bool(source.table) and system.address == settings.database(source.system).address
    if same_database and sink.table and sink.table == source.table and not (source.query or sink.has_statement):
        yield ("table",), "this is the source table itself. Name another table"
    if service.parallel and service.parallel.checkpoint == 3 and sink.operation.possible & _NEED_EARLIER_ROWS:
        yield ("operation",), "at checkpoint 3 this would miss an earlier block's rows. Set parallel.checkpoint: 2"
    if sink.errors and service.commit.rollback == "all":
        yield ("errors",), "a bad row stops this service. Set commit: {rollback: failed_rows}, or remove errors"
    if sink.errors and sink.errors.table == sink.table:
        yield ("errors",), "this is the sink's own table. Name another table"
    try:
        if sink.statement:
            sqltext.check_statement(sink.statement, system.dialect)
    except ValueError as error:
        yield ("statement",), str(error)
    for column, function in sink.functions.items():
        if unknown := sorted(sqltext.placeholders(function, system.dialect) - {"VALUE"}):
            yield ("functions", column), f"#{unknown[0]}# is not a placeholder. The column's value is #VALUE#"


def _check_queries(source: Source, dialect: str) -> Findings:
    known = {"STARTSEQ": 0, "DATE": "", "TABLE_NAME": "t"}
    for place, query in {
        ("source", "query"): source.query,
        ("source", "reset", "query"): source.reset.query,
    }.items():
        if query is None:
            continue
        used = sqltext.placeholders(query, dialect)
        if unknown := sorted(used - set(known)):
            yield place, f"#{unknown[0]}# is not a placeholder. Use #STARTSEQ#, #DATE# or #TABLE_NAME#"
        if "TABLE_NAME" in used and not (source.table or source.table_handler):
            yield place, "#TABLE_NAME# has no value. Add table or table_handler to the source"
        try:
            sqltext.bind(query, dialect, known)
            _, limited = sqltext.without_tail(query, dialect)
        except (ValueError, Misconfigured) as error:
            yield place, str(error)
            continue
        if place == ("source", "query") and limited and "STARTSEQ" not in used:
            yield place, "this LIMIT would hide all later rows. Remove it; fetch_count bounds every fetch"
        if place == ("source", "query") and "DATE" in used and source.reset.when == "none":
            yield place, "without a reset #DATE# never changes. Add one, such as reset: system_date"
