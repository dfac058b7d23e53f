"""Reads a project folder, and reports all that is wrong with it in one pass."""

from pathlib import Path
from typing import Any

from pydantic import SecretStr, TypeAdapter, ValidationError

from ismstream.config.batch import BatchService, BatchSource
from ismstream.config.batch_rules import check_batch
from ismstream.config.custom import CustomService
from ismstream.config.document import Document, Place, StandIn
from ismstream.config.kafka import check_properties
from ismstream.config.log import LogService, LogSource
from ismstream.config.log_rules import check_log
from ismstream.config.project import Project, Settings
from ismstream.config.rules import Findings, check_service, check_shared_files
from ismstream.config.service import Service
from ismstream.config.source import Source
from ismstream.config.timestamp import TimestampService, TimestampSource
from ismstream.config.topic import DebeziumService, TopicService
from ismstream.config.values import Identifier
from ismstream.model.errors import WrongCall

PROJECT_FILE = "ismstream.yaml"
MODELS = (BatchService, LogService, TimestampService, DebeziumService, TopicService, CustomService, Service)


def topic_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("topics/[!.]*")) if file.suffix.lower() in (".yaml", ".yml")]


def unread_files(folder: Path) -> list[str]:
    """A warning for each topic config that lies where none is looked for."""
    found = sorted(file for file in folder.glob("topics/[!.]*/**/*") if file.suffix.lower() in (".yaml", ".yml"))
    return [f"{file.relative_to(folder)} is not read. Move it into topics/ itself" for file in found]


def load_project(folder: Path) -> Project:
    return read_project(folder).whole()


def read_project(folder: Path, stand_in: StandIn | None = None) -> Project:
    """A topic config with a fault is left out, and named in `broken`."""
    folder = folder.resolve()
    if not (folder / PROJECT_FILE).is_file():
        raise WrongCall(
            f"there is no {PROJECT_FILE} in {folder}",
            "Go to the project's folder, name it with -C, or start one with `ismstream init`.",
        )
    main = Document(folder / PROJECT_FILE, folder, stand_in)
    settings = main.validate(Settings)
    for place, text in _check_clusters(settings) if settings else ():
        main.report(place, text)
    documents, services, origins = list[tuple[str, Document]](), dict[str, Service](), dict[str, Document]()
    files = topic_files(folder)
    for file in files:
        document = Document(file, folder, stand_in)
        documents.append((file.stem, document))
        for place, text in _check_kind(document.data):
            document.report(place, text)
        service = document.validate(next(model for model in MODELS if model.suits(document.data)))
        findings = [*_check_name(file, files), *_check_systems(document.data, main.data)]
        if service and settings and not findings:
            services[file.stem] = service = _with_defaults(service, settings)
            origins[file.stem] = document
            if file.stem in getattr(service.source, "wait_for", ()):
                findings.append((("source", "wait_for"), "this is the service itself. Name another"))
            findings += (
                check_batch(service, settings)
                if isinstance(service, BatchService)
                else check_log(service, settings)
                if isinstance(service, LogService)
                else check_service(service, settings)
            )
        for place, text in findings:
            document.report(place, text)
    for name, place, text in check_shared_files(services, settings) if settings else ():
        origins[name].report(place, text)
    broken = {name: "\n".join(map(str, sorted(one.findings))) for name, one in documents if one.findings}
    if main.findings or settings is None:
        raise WrongCall("\n".join([*map(str, sorted(main.findings)), *broken.values()]))
    return Project(folder, settings, {name: one for name, one in services.items() if name not in broken}, broken)


def _check_clusters(settings: Settings) -> Findings:
    clusters: dict[Place, dict[str, SecretStr]] = {("kafka",): settings.kafka or {}}
    clusters |= {("systems", name): one.kafka for name in settings.systems if (one := settings.cluster(name))}
    for place, properties in clusters.items():
        for key, text in check_properties({key: value.get_secret_value() for key, value in properties.items()}):
            yield ((*place, key), text) if len(place) == 1 else (place, f"{key}: {text}")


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
    name = file.stem.replace(".", "_")
    twin = next(other for other in files if other.stem.replace(".", "_") == name)
    if twin != file:
        yield (), f"{twin.name} names the same service. Rename one of the two files"


def _check_kind(data: dict[str, Any] | None) -> Findings:
    """A forgotten `kind` would otherwise read as keys that do not exist."""
    if data is None or BatchService.suits(data) or TopicService.suits(data):
        return
    source = data["source"] if isinstance(data.get("source"), dict) else {}
    places: list[Place] = [(key,) for key in data if key in BatchService.model_fields.keys() - Service.model_fields]
    places += [("source", key) for key in source if key in BatchSource.model_fields.keys() - Source.model_fields]
    for place in places:
        yield place, "only a batch service has this key. Write kind: batch, or remove it"
    if source.get("follow") is None:
        for kind, model in (("log", LogSource), ("timestamp", TimestampSource)):
            for key in (key for key in source if key in model.model_fields.keys() - Source.model_fields):
                yield ("source", key), f"only a {kind} source has this key. Write follow: {kind}, or remove it"


def _check_systems(data: dict[str, Any] | None, main: dict[str, Any] | None) -> Findings:
    """Works on the raw values, so that it still reports when other settings are wrong."""
    if data is None or main is None or not isinstance(systems := main.get("systems") or {}, dict):
        return
    sinks = data["sinks"] if isinstance(data.get("sinks"), dict) else {}
    users: dict[Place, Any] = {("source",): data.get("source")}
    users |= {("sinks", name): sink for name, sink in sinks.items()}
    users = {} if data.get("agent") else users  # Those are the agent's own.
    for stage in ("pre_tasks", "post_tasks"):
        tasks = data[stage] if isinstance(data.get(stage), list) else []
        users |= {(stage, at): task for at, task in enumerate(tasks)}
    for place, section in users.items():
        system = section.get("system") if isinstance(section, dict) else None
        if isinstance(system, str) and system not in systems:
            known = ", ".join(systems) or "none"
            yield (*place, "system"), f"{PROJECT_FILE} has no system {system}. Its systems are: {known}"
