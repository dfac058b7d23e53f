"""Writes a conversion into a project, and replaces nothing that is there."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ismstream.config.loader import MODELS, PROJECT_FILE
from ismstream.config.writing import as_yaml, check_free
from ismstream.model.errors import WrongCall
from ismstream.operations.connect.result import Conversion


def _settings(file: Path) -> Any:
    try:
        settings = (YAML().load(file.read_text(encoding="utf-8-sig")) if file.exists() else None) or {}
        settings["systems"] = settings.get("systems") or {}
    except (YAMLError, ValueError, AttributeError):
        raise WrongCall(f"{file} cannot be read", "`ismstream check` says why.") from None
    return settings


def write_project(folder: Path, conversion: Conversion, *, dry_run: bool) -> Iterator[str]:
    settings, names, added = _settings(folder / PROJECT_FILE), dict[str, str](), dict[str, Any]()
    for given, system in conversion.systems.items():
        name, known = given, settings["systems"] | added
        while (
            name in known
            and (known[name].get("url") if isinstance(known[name], dict) else known[name]) != system["url"]
        ):
            name += "_2"
        names[given] = name
        if name not in known:
            added[name] = (
                {**system, "password": f"${{{name.upper()}_PASSWORD}}"} if "password" in system else system["url"]
            )
    files = {}
    for name, service in conversion.services.items():
        for section in (service["source"], *service["sinks"].values()):
            section |= {"system": names[section["system"]]} if "system" in section else {}
        try:
            next(model for model in MODELS if model.suits(service)).model_validate(service)
        except ValidationError as error:
            first = error.errors()[0]
            raise WrongCall(f"{name} cannot be converted: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        files[f"topics/{name}.yaml"] = as_yaml(service)
    registry = (
        {"schema_registry": conversion.registry} if conversion.registry and "schema_registry" not in settings else {}
    )
    if dry_run:
        files = {PROJECT_FILE: as_yaml({"systems": added, **registry}, with_variables=True), **files}
        yield from (f"# {name}\n{text}" for name, text in files.items())
    else:
        check_free(folder, files)
        settings["systems"].update(added)
        settings.update(registry)
        (folder / "topics").mkdir(parents=True, exist_ok=True)
        files = {PROJECT_FILE: as_yaml(settings, with_variables=True), **files} if added or registry else files
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        yield from (f"wrote {name}" for name in files)
    lead = "# " * dry_run
    yield from (
        f"{lead}Set the variable {one['password'][2:-1]}, and start `run` anew."
        for one in added.values()
        if isinstance(one, dict)
    )
    yield from (lead + step for step in conversion.steps)
    for name in (name for name, service in conversion.services.items() if "enabled" in service):
        yield f"{lead}{name} has enabled: false, since it would deliver other data. Correct the following first."
    yield f"{lead}Not carried over:" if conversion.notes else f"{lead}Everything is carried over."
    yield from (f"{lead}- {' '.join(note.split())}" for note in conversion.notes)
