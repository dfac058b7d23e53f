"""Users' SQL: its #NAME# placeholders, and the tail that a fetch replaces."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ismstream.model.dialects import traits_of
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import OF_JOB, items_of

# Marks a bound parameter in all SQL that ismstream builds. No name or statement can hold a NUL.
PARAM = "\0"
SPLICED = frozenset({"TABLE_NAME", "SRC_TABLE_NAME", "TGT_TABLE_NAME"})

_WRITES = ("insert", "update", "delete", "merge", "replace", "with", "select", "call", "exec", "execute")
_PLACEHOLDER = re.compile(r"#([A-Za-z][A-Za-z0-9_]*)#")
_STANDARD = r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$|(?P<note>--[^\n]*"""
_MYSQL = r"""'(?:[^'\\]|\\.|'')*'|(?P<note>--(?=\s|$)[^\n]*|\#(?![A-Za-z]\w*\#)[^\n]*"""
_COMMON = r"""|/\*(?![+!]).*?\*/)|"(?:[^"]|"")*"|`[^`]*`|\#[A-Za-z]\w*\#|\w+|\s+|."""
_TOKEN = {False: re.compile(_STANDARD + _COMMON, re.DOTALL), True: re.compile(_MYSQL + _COMMON, re.DOTALL)}


def _tokens(text: str, dialect: str) -> Iterator[str]:
    for token in _TOKEN[traits_of(dialect).has_backslash_escapes].finditer(text):
        yield " " if token["note"] else token[0]


def placeholders(text: str, dialect: str) -> set[str]:
    """The names of the placeholders in a statement. In a longer string, #word# is plain text."""
    return {
        found[1].upper()
        for token in _tokens(text, dialect)
        for found in _PLACEHOLDER.finditer(token)
        if token.strip("'") == found[0] or found[1].upper() in SPLICED
    }


def bind(
    text: str, dialect: str, values: Mapping[str, object], *, lists: bool = False, spliced: Collection[str] = SPLICED
) -> tuple[str, list[object]]:
    """Replace each placeholder by a parameter, or by a checked table name.

    With `lists`, a user's own parameter that stands alone in `in (...)` gives one for each of its items.
    """
    pieces: list[str] = []
    parameters: list[object] = []

    def splice(found: re.Match[str]) -> str:
        name = found[1].upper()
        if name in spliced and name in values:
            return checked_name(str(values[name]))
        if found[1] in values:
            raise Misconfigured(
                f"{found[0]} stands inside a longer quoted text, where it cannot be a parameter",
                f"Join the pieces in SQL, for example concat({found[0]}, '...').",
            )
        return found[0]

    tokens = list(_tokens(text, dialect))
    words = [(at, token.lower()) for at, token in enumerate(tokens) if not token.isspace()]
    fours = zip(words, words[1:], words[2:], words[3:], strict=False)
    alone = {at for (_, a), (_, b), (at, _), (_, c) in fours if lists and (a, b, c) == ("in", "(", ")")}
    for at, token in enumerate(tokens):
        whole = _PLACEHOLDER.fullmatch(token.strip("'"))
        if whole and (name := whole[1].upper()) in values and name not in spliced:
            value = values[name]
            items: Sequence[object] = (
                items_of(value) if at in alone and isinstance(value, str) and name not in OF_JOB else [value]
            )
            pieces.append(", ".join([PARAM] * len(items)))
            parameters += items
        else:
            pieces.append(_PLACEHOLDER.sub(splice, token))
    return "".join(pieces).rstrip("; \t\r\n"), parameters


def check_statement(text: str, dialect: str) -> None:
    """Raise ValueError unless this is one statement that leaves its transaction open."""
    words = [token.lower() for token in _tokens(text.rstrip("; \t\r\n"), dialect) if not token.isspace()]
    if not words or words[0] not in _WRITES or ";" in words or PARAM in text:
        raise ValueError(f"write a single statement that begins with one of {', '.join(_WRITES)}")


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[\w$]+(\.[\w$]+)*", name):
        raise Misconfigured(
            f"the table name {name!r} cannot be put into SQL",
            "A name that fills a placeholder may hold letters, digits, _, $ and dots only.",
        )
    return name


def without_tail(query: str, dialect: str) -> tuple[str, bool]:
    """Cut off the final ORDER BY and LIMIT, and say whether there was a limit.

    Inside a subquery they would make the server sort the whole backlog for every fetch, or cut
    between rows of one serial. Raises ValueError for a text that is not one statement.
    """
    tokens, row_limit = list(_tokens(query, dialect)), traits_of(dialect).row_limit
    while tokens and (tokens[-1].isspace() or tokens[-1] == ";"):
        tokens.pop()
    words = [(at, token.lower()) for at, token in enumerate(tokens) if not token.isspace()]
    depth, cut, limited, order_matters = 0, len(tokens), False, False
    for (at, word), (_, following) in zip(words, [*words[1:], (0, "")], strict=False):
        depth += (word == "(") - (word == ")")
        if word in (";", PARAM):
            raise ValueError("the query must be a single SELECT statement")
        if word == row_limit and (word == "rownum" or re.match(r"\d|\($", following)) and not depth:
            raise ValueError(f"{word.upper()} would pick rows in any order. Remove it; fetch_count bounds every fetch")
        if depth:
            continue
        order_matters |= (word, following) == ("distinct", "on")
        counted = word in ("limit", "offset") and re.match(r"\d|all$", following) is not None
        limits = counted or (word == "fetch" and following in ("first", "next"))
        if limits or ((word, following) == ("order", "by") and not order_matters):
            cut, limited = min(cut, at), limited or limits
    return "".join(tokens[:cut]), limited
