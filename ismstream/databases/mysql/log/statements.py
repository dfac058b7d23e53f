"""What a statement in the log does to tables. Whatever is not known to be harmless counts as replacing its table."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from ismstream.databases.mysql.log.events import Text
from ismstream.databases.mysql.log.words import Words, words_of
from ismstream.model.cascades import Name

_WORDS_OF_WRITE = 500  # Its tables are named before its values.
_NOT_COLUMNS = ("INDEX", "KEY", "UNIQUE", "FULLTEXT", "SPATIAL", "CHECK", "CONSTRAINT", "FOREIGN", "PARTITION")
_KEEP_ROWS = (
    "ALGORITHM", "LOCK", "COMMENT", "AUTO_INCREMENT", "FORCE", "ALTER", "ENABLE", "DISABLE", "ROW_FORMAT", "DEFAULT",
    "KEY_BLOCK_SIZE", "CHARACTER", "CHARSET", "COLLATE", "ANALYZE", "OPTIMIZE", "REBUILD", "CHECK",
    "COALESCE", "PARTITION", "REMOVE", "ENCRYPTION", "COMPRESSION", "TABLESPACE", "STATS_PERSISTENT",
    "STATS_AUTO_RECALC", "STATS_SAMPLE_PAGES",
)  # fmt: skip
_SYNONYMS = {"integer": "int", "numeric": "decimal", "dec": "decimal", "bool": "tinyint(1)", "boolean": "tinyint(1)"}


class Clause(NamedTuple):
    """Of an ALTER TABLE."""

    action: Literal["add", "drop", "change", "convert", "set default", "drop reference"]
    name: str = ""
    new_name: str = ""
    type: str = ""  # as the catalog would spell it. Empty if it stays.
    is_required: bool = False
    is_filled: bool = False  # The rows get values that are not logged.
    is_numbered: bool = False


class Statement(NamedTuple):
    verb: Literal["write", "truncate", "create", "replace", "alter", "savepoint", "rollback"]
    tables: tuple[Name, ...] = ()  # An empty schema or name stands for all.
    clauses: tuple[Clause, ...] = ()
    savepoint: str = ""


def read_statement(text: Text) -> Statement | None:
    """None for one that leaves all rows and columns as they are."""
    tokens = words_of(text.sql, escapes=text.has_backslash_escapes)
    start = list(islice(tokens, _WORDS_OF_WRITE))
    is_write = bool(start) and start[0].key in ("INSERT", "REPLACE")
    words, schema = Words(start if is_write else [*start, *tokens]), text.schema
    if words.take("SET STATEMENT"):
        words.past("FOR")
    if words.take("SAVEPOINT"):
        return Statement("savepoint", savepoint=words.name().lower())
    if words.take("ROLLBACK"):
        words.take("WORK", "TO", "SAVEPOINT")
        return Statement("rollback", savepoint=words.name().lower())
    if words.take("TRUNCATE"):
        words.take("TABLE")
        return Statement("truncate", (words.table(schema),))
    if words.take("ALTER"):
        return _alter(words, schema)
    if words.key in ("CREATE", "DROP", "RENAME"):
        return _definition(words, schema)
    return _write(words, schema)


def _named(words: Words, schema: str) -> tuple[Name, ...]:
    """Every word before the values and the conditions, as if it named a table."""
    found, depth = [], 0
    while words and (depth or words.key not in ("SET", "WHERE")):
        depth += (words.key == "(") - (words.key == ")")
        found.append(words.table(schema))
    return tuple(name for name in dict.fromkeys(found) if name[1])


def _write(words: Words, schema: str) -> Statement | None:
    if words.take("INSERT", "REPLACE"):
        words.take("LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO")
        return Statement("write", (words.table(schema),))
    if words.take("LOAD") and words.past("TABLE"):
        return Statement("write", (words.table(schema),))
    if words.key in ("UPDATE", "DELETE", "WITH"):
        return Statement("write", _named(words, schema))
    if words.take("SELECT"):  # It calls a stored function that has written.
        return Statement("replace", ((words.table(schema)[0], ""),))
    return None


def _definition(words: Words, schema: str) -> Statement | None:
    is_new = words.take("CREATE") and not words.take("OR REPLACE")
    words.take("DROP", "RENAME")
    if words.take("DATABASE", "SCHEMA"):
        words.take("IF EXISTS")
        return None if is_new else Statement("replace", ((words.name(), ""),))
    if words.take("INDEX"):
        words.take("IF EXISTS")
        is_key = words.name().upper() == "PRIMARY" and words.past("ON")
        return Statement("replace", (words.table(schema),)) if is_key else None
    if not words.take("TABLE", "TABLES"):
        return None
    words.take("IF EXISTS", "IF NOT EXISTS")
    if is_new:
        return Statement("create", (words.table(schema),))
    tables = []
    for item in words.items():
        tables.append(item.table(schema))
        tables += [item.table(schema)] if item.key != "(" and item.past("TO") else []
    return Statement("replace", tuple(tables))


def _alter(words: Words, schema: str) -> Statement | None:
    words.take("ONLINE")
    drops_rows = words.take("IGNORE")
    if not words.take("TABLE"):
        return None
    words.take("IF EXISTS")
    table = words.table(schema)
    if words.take("WAIT"):
        words.name()
    words.take("NOWAIT")
    if words.key == "REORGANIZE":  # A list that leaves a value out drops its rows.
        return Statement("replace", (table,)) if words.has("IN") else None
    others = tuple(_other_tables(Words(words.rest), schema))
    clauses = [clause for item in words.items() for clause in _clauses(item)]
    if drops_rows or None in clauses:
        return Statement("replace", (table, *others))
    return Statement("alter", (table,), tuple(filter(None, clauses))) if clauses else None


def _other_tables(words: Words, schema: str) -> Iterator[Name]:
    while words:
        if words.take("TABLE") or (words.take("RENAME") and words.key not in ("COLUMN", "INDEX", "KEY")):
            words.take("TO", "AS")
            yield words.table(schema)
        else:
            words.name()


def _clauses(words: Words) -> Iterator[Clause | None]:
    """None for what may change the rows, the key or the cascades in any way."""
    if words.has("PRIMARY", "VERSIONING") or (words.has("REFERENCES") and words.has("CASCADE", "SET")):
        yield None
    elif words.take("ADD"):
        if words.key not in _NOT_COLUMNS:
            words.take("COLUMN", "IF NOT EXISTS")
            for one in words.items():
                yield _column("add", "", one)
    elif words.take("DROP FOREIGN KEY", "DROP CONSTRAINT"):
        words.take("IF EXISTS")
        yield Clause("drop reference", words.name())
    elif words.take("DROP INDEX", "DROP KEY", "DROP CHECK"):
        words.take("IF EXISTS")
        yield from [None] * (words.name().upper() == "PRIMARY")
    elif words.take("DROP"):
        is_partition = words.key == "PARTITION"
        words.take("COLUMN", "IF EXISTS")
        yield None if is_partition else Clause("drop", words.name())
    elif (is_renamed := words.key == "CHANGE") or words.key == "MODIFY":
        words.take("CHANGE", "MODIFY", "COLUMN", "IF EXISTS")
        yield _column("change", words.name() if is_renamed else "", words)
    elif words.take("RENAME COLUMN"):
        words.take("IF EXISTS")
        old, _, new = words.name(), words.name(), words.name()
        yield Clause("change", old, new)
    elif words.key == "ALTER" and words.has("DEFAULT"):
        words.take("ALTER", "COLUMN", "IF EXISTS")
        yield Clause("set default", words.name())
    elif words.take("CONVERT TO"):
        yield Clause("convert")
    elif words.take("ENGINE"):
        words.take("=")
        yield from [None] * (words.name().upper() != "INNODB")
    elif not (words.key in _KEEP_ROWS or words.take("RENAME INDEX", "RENAME KEY")):
        yield None


def _column(action: Literal["add", "change"], old: str, words: Words) -> Clause:
    name, type_ = words.name(), words.name().lower()
    if words.key == "(":
        type_ += f"({','.join(word.text for item in words.items() for word in item.rest)})"
    bare, bracket, sizes = type_.partition("(")
    type_ = _SYNONYMS.get(bare, bare) + bracket + sizes + " unsigned" * words.has("UNSIGNED", "ZEROFILL")
    keys = " ".join(word.key or "'" for word in words.rest)
    is_required, is_computed = "NOT NULL" in keys, words.has("AS")
    is_numbered = words.has("AUTO_INCREMENT", "SERIAL") or bare == "serial"
    has_default = (
        is_required or is_numbered or bare == "timestamp" or (words.has("DEFAULT") and "DEFAULT NULL" not in keys)
    )
    return Clause(
        action, old or name, name, type_, is_required, is_computed or (action == "add" and has_default), is_numbered
    )
