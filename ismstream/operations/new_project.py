"""`ismstream init`: writes a project that already runs."""

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ismstream.config.loader import PROJECT_FILE
from ismstream.config.log import LogService
from ismstream.config.project import Project, Settings, System
from ismstream.config.writing import as_identifier, as_yaml, check_free
from ismstream.databases.pool import Database, Databases
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model.errors import IsmError, WrongCall
from ismstream.producers.sources.log.administration import source_database
from ismstream.producers.sources.log.contract import open_log

_HEAD = """# Each file in topics/ is one service. `ismstream check` tries it all; `ismstream run` runs it.
# To keep a password out of this file: {url: ..., password: "${VARIABLE}"}
"""
_PASSWORD_VARIABLE = re.compile(r":(\$\{(\w+)\})(?=@)")
_SAMPLE = """
create table orders (seq integer primary key autoincrement, region text, amount decimal(12, 2), qty integer);
insert into orders (region, amount, qty) values ('eu', 19.99, 2), ('us', 5.25, 1), ('eu', 120, 3);
"""


def write_new_project(
    folder: Path,
    source: str | None,
    target: str | None,
    tables: Sequence[str],
    serial: str | None,
    follow: str = "serial",
) -> list[str]:
    """Returns what was written, which tables were left out, and any warning."""
    if (folder / PROJECT_FILE).exists():
        raise WrongCall(f"{folder / PROJECT_FILE} exists already", "Edit it, or choose another folder with -C.")
    if (source is None) != (target is None) or (source is None and (tables or serial or follow == "log")):
        raise WrongCall("give both a source URL and a target URL, or neither")
    folder.mkdir(parents=True, exist_ok=True)
    if source is None or target is None:
        source, target = "sqlite:///sample.db", "sqlite:///copy.db"
        if not (folder / "sample.db").exists():
            with closing(sqlite3.connect(folder / "sample.db")) as sample:
                sample.executescript(_SAMPLE)
    origin, destination = _system(source, "source", folder), _system(target, "target", folder)
    suffix = "_copy" if origin.address == destination.address else ""
    files: dict[str, dict[str, Any]] = {}
    notes: list[str] = []
    if follow == "log":
        files, notes = _log_service(origin, destination, tables, serial)
    for table, named, key in _tables(origin, tables, serial) if follow == "serial" else ():
        column = named or key
        name = as_identifier(table.name)
        name += f"_{len(files)}" if f"topics/{name}.yaml" in files else ""
        if column is None:
            notes.append(f"left out {table.name}: its primary key is not one integer column. Use --table and --serial")
            continue
        files[f"topics/{name}.yaml"] = {
            "source": {
                "system": "source",
                "table": table.name,
                "serial": column,
                "interval": "1s",
            },
            "sinks": {
                "copy": {"system": "target", "table": table.bare_name + suffix, "create": True}
                | ({"key": [key]} if key == column else {})  # With another serial, a key may come twice.
            },
        }
    if follow == "serial" and origin.traits.log:
        taken = "takes those tables too, and " * bool(notes)
        notes += [f"`init --follow log` {taken}also sees updates and deletes, which a serial does not"] * bool(
            notes or files
        )
    if not files:
        raise WrongCall("\n".join(notes) or "the source has no tables")
    check_free(folder, files)
    (folder / "topics").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(as_yaml(content), encoding="utf-8")
    (folder / PROJECT_FILE).touch(0o600)  # The URLs may hold passwords.
    settings = {"kafka": "local", "systems": {"source": _setting(source), "target": _setting(target)}}
    (folder / PROJECT_FILE).write_text(_HEAD + as_yaml(settings, with_variables=True), encoding="utf-8")
    if any(system.address.password and not system.password for system in (origin, destination)):
        notes.append(f"warning: {PROJECT_FILE} holds a password. Its second line says how to keep it out")
    return [*(f"wrote {name}" for name in (PROJECT_FILE, *files)), *notes, *_target_warnings(destination)]


def _log_service(
    origin: System, destination: System, tables: Sequence[str], serial: str | None
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Its file, and what the source still needs."""
    if serial or not origin.traits.log:
        raise WrongCall(
            "--follow log takes no --serial"
            if serial
            else "only the log of PostgreSQL, MySQL or MariaDB can be followed"
        )
    if not destination.traits.mirrors:
        raise WrongCall("a log's tables go to PostgreSQL, MySQL, MariaDB or SQLite")
    name = as_identifier(str(origin.address.database or "log"))
    copy = {"schema": "copy"} if origin.address == destination.address else {}
    content = {
        "source": {"system": "source", "follow": "log"} | ({"tables": list(tables)} if tables else {}),
        "sinks": {"copy": {"system": "target", "create": True, "new_columns": "add", **copy}},
    }
    settings = Settings.model_validate({"kafka": "local"}).model_copy(
        update={"systems": {"source": origin, "target": destination}}
    )
    project = Project(Path(), settings, {name: LogService.model_validate(content)}, {})
    with closing(Databases()) as databases, source_database(project, name, databases).session() as session:
        log = open_log(project, name, lambda: session)
        found = log.obstacles(log.planned(), is_new=True)
    return {f"topics/{name}.yaml": content}, [f"warning: {error}" for error in found]


def _setting(url: str) -> dict[str, str] | str:
    """A password in a variable gets a key of its own, where no sign in it needs escaping."""
    variable, rest = _PASSWORD_VARIABLE.search(url), _PASSWORD_VARIABLE.sub("", url, 1).replace("${", "$${")
    return {"url": rest, "password": variable[1]} if variable else rest


def _system(url: str, which: str, folder: Path) -> System:
    setting = {"url": _PASSWORD_VARIABLE.sub("", url, 1)}
    if variable := _PASSWORD_VARIABLE.search(url):
        if variable[2] not in os.environ:
            raise WrongCall(f"the {which}: the variable {variable[2]} is not set", "Export it.")
        setting["password"] = os.environ[variable[2]]
    try:
        return System.model_validate(setting, context={"folder": folder})
    except ValidationError as error:
        raise WrongCall(f"the {which}: {error.errors()[0]['ctx']['error']}") from None


def _target_warnings(system: System) -> Iterator[str]:
    """The project can be written before its target is ready."""
    with closing(Database("the target", system)) as database:
        try:
            if not database.is_missing:
                with database.session():
                    pass
        except IsmError as error:
            yield f"warning: {error}"


def _tables(system: System, names: Sequence[str], serial: str | None) -> Iterator[tuple[Table, str | None, str | None]]:
    """Each table, its column that `serial` names, and its integer primary key."""
    with closing(Database("the source", system)) as database, database.session() as session:
        for name in names or [name for name in session.table_names() if not name.lower().startswith("ismstream_")]:
            table = session.table(name, "Correct --table.")
            named = table.column(serial) if serial else None
            if serial and names and named is None:
                raise WrongCall(f"{name} has no column {serial}; it has {', '.join(table.columns)}")
            key = next((index.columns for index in session.indexes(table) if index.primary), ())
            unique = [index.columns for index in session.indexes(table) if index.unique]
            if named and named.name in key and not named.numbered and (named.name,) not in unique:
                raise WrongCall(
                    f"{name}.{named.name} is only a part of its primary key, so rows could be missed",
                    "Name a column that grows with every row, or add one and let `auto_serial` fill it.",
                )
            yield table, named.name if named else None, _integer_key(session, table)


def _integer_key(session: Session, table: Table) -> str | None:
    key = next((index.columns for index in session.indexes(table) if index.primary), ())
    if len(key) != 1:
        return None
    type_ = table.columns[key[0]].type
    is_whole = type_.kind == "decimal" and (type_.scale == 0 or (type_.dialect, type_.scale) == ("oracle", None))
    return key[0] if type_.kind == "integer" or is_whole else None
