"""The names and paths of the files that are written."""

import posixpath
import re
from collections.abc import Callable
from datetime import datetime
from fnmatch import fnmatchcase

from ismstream.files.stores.store import Store
from ismstream.model.dates import Pattern, fill_moment
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import Parameters, fill

_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f\\]")
_TIMES = ("PROC_START_TIME", "PROC_END_TIME", "PREV_PROC_START_TIME", "PREV_PROC_END_TIME")
_FORMS = {
    **{suffix: suffix for suffix in ("csv", "tsv", "json", "xml", "avro", "parquet", "xlsx", "zip")},
    **dict.fromkeys(("jsonl", "ndjson"), "json"),
}
_LONGEST = 255  # on any common file system


def fill_name(pattern: str, parameters: Parameters, moment: Callable[[Pattern], datetime]) -> str:
    def inside_directory(value: str) -> str:
        if "/" in value:
            raise Misconfigured(f"{value!r} cannot be part of a file's name", "Take its parameter out of the name.")
        return value

    times = {name: re.sub(r"\D", "", str(value)) for name, value in parameters.items() if name in _TIMES}
    file = {"TGT_FILE_NAME": posixpath.basename(str(parameters.get("TGT_FILE_NAME") or ""))}
    name = fill(fill_moment(pattern, moment), {**parameters, **times, **file}, inside_directory)
    return name if pattern.startswith("/") else name.lstrip("/")


def is_usable(name: str) -> bool:
    return not (_FORBIDDEN.search(name) or re.search(r"[\ud800-\udfff]", name))


def locate(store: Store, name: str) -> str:
    """Below the system's directory, unless the name is absolute and the system allows that."""
    parts = name.split("/")
    if ".." in parts or parts[-1] in ("", ".") or _FORBIDDEN.search(name):
        raise Misconfigured(
            f"{name!r} cannot be a file's name", "It may hold no .., backslash or control character. Change it."
        )
    if max(map(len, parts)) > _LONGEST:
        raise Misconfigured(f"the name {name[:40]}... has more than {_LONGEST} characters", "Shorten it.")
    if name.startswith("/") and store.system.absolute_paths:
        return posixpath.normpath(name)
    return posixpath.normpath(posixpath.join(store.address.directory, name.lstrip("/")))


def temp_path(store: Store, path: str, tag: str) -> str:
    """It shares nothing with the final name, so that no receiver's wildcard takes it."""
    if store.system.temp_directory:
        return posixpath.join(store.address.directory, store.system.temp_directory, f"ismstream-{tag}.tmp")
    return posixpath.join(posixpath.dirname(path), f".ismstream-{tag}.tmp")


def is_temporary(name: str) -> bool:
    return re.fullmatch(r"\.?ismstream-.*\.tmp(\.link)?", name) is not None


def matches(name: str, pattern: str) -> bool:
    """A wildcard takes no hidden file, and none that is being written."""
    is_shown = pattern.startswith(".") or not name.startswith(".")
    return is_shown and fnmatchcase(name, pattern.replace("[", "[[]")) and not is_temporary(name)


def promised_form(name: str) -> tuple[str | None, bool]:
    """The format that a name's suffix stands for, if it is a well-known one, and whether it is gzipped."""
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    return _FORMS.get(suffix), name.lower().endswith(".gz")
