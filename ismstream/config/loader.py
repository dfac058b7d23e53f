"""Reads a project folder, and reports all that is wrong with it in one pass."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ismstream import sqltext
from ismstream.config.document import Document, Place
from ismstream.config.kafka import check_properties
from ismstream.config.project import Project, Settings
from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.config.source import Source
from ismstream.config.values import Identifier
from ismstream.errors import Misconfigured, WrongCall

PROJECT_FILE = "ismstream.yaml"
_NEED_EARLIER_ROWS = {"update", "update_ignore", "delete"}
Findings = Iterator[tuple[Place, str]]


def load_project(folder: Path) -> Project:
    folder = folder.resolve()
    if not (folder / PROJECT_FILE).is_file():
        raise WrongCall(
            f"there is no {PROJECT_FILE} in {folder}",
            "Go to the project's folder, name it with -C, or start one with `ismstream init`.",
        )
    main = Document(folder / PROJECT_FILE, folder)
    settings = main.validate(Settings)
    if settings and settings.kafka:
        for key, text in check_properties({k: v.get_secret_value() for k, v in settings.kafka.items()}):
            main.report(("kafka", key), text)
    documents, services = [main], dict[str, Service]()
    files = [file for file in sorted(folder.glob("topics/[!.]*")) if file.suffix.lower() in (".yaml", ".yml")]
    for file in files:
        document = Document(file, folder)
        documents.append(document)
        service = document.validate(Service)
        findings = [*_check_name(file, files), *_check_systems(document.data, main.data)]
        if service and settings and not findings:
            services[file.stem] = service = _with_defaults(service, settings)
            findings += _check_service(service, settings)
        for place, text in findings:
            document.report(place, text)
    found = [str(finding) for document in documents for finding in sorted(document.findings)]
    if found or settings is None:
        raise WrongCall("\n".join(found))
    return Project(folder, settings, services)


def _with_defaults(service: Service, settings: Settings) -> Service:
    if service.parallel is None:
        return service
    own = {name: getattr(service.parallel, name) for name in service.parallel.model_fields_set}
    return service.model_copy(update={"parallel": settings.parallel.model_copy(update=own)})


def _check_name(file: Path, files: list[Path]) -> Findings:
    try:
        TypeAdapter(Identifier).validate_python(file.stem)
    except ValidationError as error:
        yield (), f"the file's name is the service's name: {error.errors()[0]['ctx']['error']}"
    # Kafka takes . and _ in topic names for the same character.
    twin = next(other for other in files if other.stem.replace(".", "_") == file.stem.replace(".", "_"))
    if twin != file:
        yield (), f"{twin.name} names the same service. Rename one of the two files"


def _check_systems(data: dict[str, Any] | None, main: dict[str, Any] | None) -> Findings:
    """Works on the raw values, so that it still reports when other settings are wrong."""
    if data is None or main is None or not isinstance(systems := main.get("systems") or {}, dict):
        return
    sinks = data["sinks"] if isinstance(data.get("sinks"), dict) else {}
    users: dict[Place, Any] = {("source",): data.get("source")}
    users |= {("sinks", name): sink for name, sink in sinks.items()}
    for place, section in users.items():
        system = section.get("system") if isinstance(section, dict) else None
        if isinstance(system, str) and system not in systems:
            known = ", ".join(systems) or "none"
            yield (*place, "system"), f"{PROJECT_FILE} has no system {system}. Its systems are: {known}"


def _check_service(service: Service, settings: Settings) -> Findings:
    yield from _check_queries(service.source, settings.systems[service.source.system].dialect)
    numbers = settings.systems[service.source.system].dialect in ("postgresql", "mysql", "sqlite")
    if service.source.auto_serial and not numbers:
        yield ("source", "auto_serial"), "this needs PostgreSQL, MySQL or SQLite. Fill the serial from a sequence"
    if service.parallel and len(service.sinks) > 1:
        yield ("parallel",), "parallel mode allows one sink. Remove parallel, or make a service for each sink"
    if service.partitions < service.workers:
        yield (
            ("topic", "partitions"),
            f"{service.workers} workers need as many partitions. Raise it or remove it",
        )
    if settings.kafka is None and (service.topic.replication or 1) > 1:
        yield ("topic", "replication"), "kafka: local is one broker. Remove replication, or name a cluster"
    systems = {sink.system: settings.systems[sink.system] for sink in service.sinks.values() if sink.system}
    files = {system.address: name for name, system in systems.items() if system.dialect == "sqlite"}
    if service.commit.two_phase and len(files) > 1:
        yield (
            ("sinks",),
            f"{' and '.join(files.values())} cannot commit together, because SQLite cannot prepare a "
            "transaction. Keep one SQLite file among the targets, or set commit: {two_phase: false}",
        )
    for name, sink in service.sinks.items():
        findings = _check_topic(name, service, settings) if sink.topic else _check_table(sink, service, settings)
        yield from ((("sinks", name, *place), text) for place, text in findings)


def _check_topic(name: str, service: Service, settings: Settings) -> Findings:
    topic = str(service.sinks[name].topic)
    if service.parallel:
        yield ("topic",), "a topic takes one block at a time. Remove parallel"
    if (first := next(other for other, sink in service.sinks.items() if sink.topic == topic)) != name:
        yield ("topic",), f"the sink {first} writes to this topic too. Give each its own"
    if topic.startswith(f"{settings.prefix}.") and topic.endswith((".source", ".routed", ".checkpoint")):
        yield ("topic",), "names of this form are those of ismstream's own topics. Choose another"


def _check_table(sink: Sink, service: Service, settings: Settings) -> Findings:
    source, system = service.source, settings.systems[str(sink.system)]
    same_database = system.address == settings.systems[source.system].address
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
