"""The #NAME# parameters of file names and tasks."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime

from ismstream.model.errors import Misconfigured

Value = str | int | None
Parameters = Mapping[str, Value]

# What is known of a block before it is written, and so can name a file.
OF_BLOCK = (
    "SERVICE_ID", "PROC_DT", "JOB_ORDER", "START_SEQ", "END_SEQ", "DATA_COUNT", "END_REACHED", "SRC_TABLE_NAME",
    "PROC_START_TIME",
)  # fmt: skip
OF_TASK = (*OF_BLOCK, "TGT_FILE_NAME", "TGT_TABLE_NAME", "FILE_SIZE", "PROC_END_TIME", "IDEMPOTENCY_KEY")
OF_JOB = (
    "RULE_ID", "SERVICE_ID", "JOB_ID", "PROC_DT", "PROC_START_TIME", "PREV_PROC_START_TIME", "PREV_PROC_END_TIME",
    "SRC_FILE_NAME", "SRC_FILE_STEM", "SRC_FILE_PATH", "SRC_TABLE_NAME", "TGT_FILE_NAME", "TGT_TABLE_NAME",
    "IDEMPOTENCY_KEY", "PROC_END_TIME", "DATA_COUNT", "FILE_SIZE",
)  # fmt: skip
_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_PLACEHOLDER = re.compile(rf"#({_NAME})(?::(\d\d?))?#")


class NoValue(Misconfigured):
    """Only a job's request can give this parameter."""


def start_of(parameters: Parameters) -> datetime:
    """What a job's date patterns show: its business day, at the time of day of its first start."""
    day = date.fromisoformat(str(parameters["PROC_DT"]))
    return datetime.combine(day, datetime.fromisoformat(str(parameters["PROC_START_TIME"])).time())


def used_in(text: str) -> set[str]:
    return {found[1].upper() for found in _PLACEHOLDER.finditer(text)}


def fill_table(name: str, parameters: Parameters) -> str:
    """#TABLE_NAME# is left for the sink."""

    def piece(found: re.Match[str]) -> str:
        if found[0] == "#TABLE_NAME#":
            return found[0]
        if parameters.get(found[1].upper()) is None:
            raise NoValue(f"{found[0]} in the table's name {name} has no value", "Give it with --param.")
        if not re.fullmatch(r"[\w$]+", text := fill(found[0], parameters)):
            raise Misconfigured(f"{text!r} cannot be part of a table's name", "Use letters, digits, _ and $ only.")
        return text

    return _PLACEHOLDER.sub(piece, name)


def check_known(used: Collection[str], known: Collection[str]) -> None:
    if unknown := sorted(set(used) - set(known)):
        raise ValueError(f"#{unknown[0]}# is not a parameter here. Use one of {', '.join(known)}")


def check_own_name(name: str) -> str:
    """The name of a user's parameter, in upper case."""
    if not re.fullmatch(_NAME, name):
        raise ValueError(
            f"{name[:60]!r} is not a parameter's name, which begins with a letter and holds A-Z, 0-9 and _"
        )
    if name.upper() in OF_JOB:
        raise ValueError(f"{name.upper()} is built in, and takes no other value. Choose another name")
    return name.upper()


def read_pairs(texts: Iterable[str]) -> dict[str, str]:
    """Each text is `a=1` or ISM's `a=1&b=2`. Any other `&`, and `\\&`, is part of a value."""
    found: dict[str, str] = {}
    for pair in (pair for text in texts for pair in re.split(rf"(?<!\\)&(?={_NAME}=)", text)):
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"{pair[:60]!r} has no value. Write it as NAME=VALUE")
        if (name := check_own_name(name.strip())) in found:
            raise ValueError(f"{name} is given twice")
        found[name] = value.replace("\\&", "&")
    return found


def as_one_text(value: object) -> object:
    """A list is its items with commas between them."""
    return ",".join(str(item).replace(",", "\\,") for item in value) if isinstance(value, list | tuple) else value


def items_of(text: str) -> list[str]:
    return [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", text)]


def fill(text: str, parameters: Parameters, escape: Callable[[str], str] = str) -> str:
    """In one pass, so that a value is never read for placeholders. `#NAME:4#` pads with zeros to four digits."""

    def value(found: re.Match[str]) -> str:
        given = parameters[found[1].upper()]
        return "" if given is None else escape(str(given).zfill(int(found[2] or 0)))

    return _PLACEHOLDER.sub(value, text)
