"""`ismstream init`: writes a project that already runs."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ismstream.config.loader import PROJECT_FILE
from ismstream.config.project import System
from ismstream.config.writing import as_identifier, as_yaml, check_free
from ismstream.databases.pool import Database
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.errors import WrongCall

_HEAD = """# Each file in topics/ is one service. `ismstream check` tries it all; `ismstream run` runs it.
# To keep a password out of this file: {url: ..., password: "${VARIABLE}"}
"""
_SAMPLE = """
create table orders (seq integer primary key autoincrement, region text, amount decimal(12, 2), qty integer);
insert into orders (region, amount, qty) values ('eu', 19.99, 2), ('us', 5.25, 1), ('eu', 120, 3);
"""


def write_starter(
    folder: Path, source: str | None, target: str | None, tables: Sequence[str], serial: str | None
) -> list[str]:
    """Returns what was written, and which tables were left out."""
    if (folder / PROJECT_FILE).exists():
        raise WrongCall(f"{folder / PROJECT_FILE} exists already", "Edit it, or choose another folder with -C.")
    if (source is None) != (target is None) or (source is None and (tables or serial)):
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
    notes = []
    for table, column in _serials(origin, tables, serial):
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
                "fetch_count": 10000,
                "interval": "1s",
            },
            "sinks": {"copy": {"system": "target", "table": table.bare_name + suffix, "create": True}},
        }
    if not files:
        raise WrongCall("\n".join(notes) or "the source has no tables")
    check_free(folder, files)
    (folder / "topics").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(as_yaml(content), encoding="utf-8")
    (folder / PROJECT_FILE).touch(0o600)  # The URLs may hold passwords.
    settings = {"kafka": "local", "systems": {"source": source, "target": target}}
    (folder / PROJECT_FILE).write_text(_HEAD + as_yaml(settings), encoding="utf-8")
    return [*(f"wrote {name}" for name in (PROJECT_FILE, *files)), *notes]


def _system(url: str, which: str, folder: Path) -> System:
    try:
        return System.model_validate(url, context={"folder": folder})
    except ValidationError as error:
        raise WrongCall(f"the {which}: {error.errors()[0]['ctx']['error']}") from None


def _serials(system: System, names: Sequence[str], serial: str | None) -> Iterator[tuple[Table, str | None]]:
    with closing(Database("the source", system)) as database, database.session() as session:
        for name in names or [name for name in session.table_names() if not name.lower().startswith("ismstream_")]:
            table = session.table(name, "Correct --table.")
            named = table.column(serial) if serial else None
            if serial and names and named is None:
                raise WrongCall(f"{name} has no column {serial}; it has {', '.join(table.columns)}")
            yield table, named.name if named else _integer_key(session, table)


def _integer_key(session: Session, table: Table) -> str | None:
    key = next((index.columns for index in session.indexes(table) if index.primary), ())
    return key[0] if len(key) == 1 and table.columns[key[0]].type.kind == "integer" else None
