"""The #NAME# parameters of file names and tasks."""

import re
from collections.abc import Callable, Collection, Mapping

Value = str | int | None
Parameters = Mapping[str, Value]

# What is known of a block before it is written, and so can name a file.
OF_BLOCK = (
    "SERVICE_ID", "PROC_DT", "JOB_ORDER", "START_SEQ", "END_SEQ", "DATA_COUNT", "END_REACHED", "SRC_TABLE_NAME",
    "PROC_START_TIME",
)  # fmt: skip
OF_TASK = (*OF_BLOCK, "TGT_FILE_NAME", "TGT_TABLE_NAME", "FILE_SIZE", "PROC_END_TIME", "IDEMPOTENCY_KEY")
_PLACEHOLDER = re.compile(r"#([A-Za-z][A-Za-z0-9_]*)(?::(\d\d?))?#")


def used_in(text: str) -> set[str]:
    return {found[1].upper() for found in _PLACEHOLDER.finditer(text)}


def check_known(used: Collection[str], known: Collection[str]) -> None:
    if unknown := sorted(set(used) - set(known)):
        raise ValueError(f"#{unknown[0]}# is not a parameter here. Use one of {', '.join(known)}")


def fill(text: str, parameters: Parameters, escape: Callable[[str], str] = str) -> str:
    """In one pass, so that a value is never read for placeholders. `#NAME:4#` pads with zeros to four digits."""

    def value(found: re.Match[str]) -> str:
        given = parameters[found[1].upper()]
        return "" if given is None else escape(str(given).zfill(int(found[2] or 0)))

    return _PLACEHOLDER.sub(value, text)
