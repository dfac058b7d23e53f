"""Gives a staged file its final name, or adds it to the file of that name. A repeat does no harm."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from ismstream.files.stores.store import Store
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.model.faults import Point, reach

_PIECE = 32 * 2**20


@dataclass(frozen=True)
class Staged:
    """A whole file under a temporary name. That this name is gone is the proof that it was published."""

    server: str
    temp: str | None  # None where the server cannot rename, and the bytes are kept elsewhere
    path: str
    if_exists: Literal["fail", "overwrite", "append"]
    size: int
    head: int = 0  # the number of its first bytes that an append leaves out
    offset: int = 0  # the size of the file that it is appended to
    volume: int | None = None

    @property
    def final_size(self) -> int:
        return self.offset + self.size - self.head if self.offset else self.size


def _second_name(temp: str | None) -> str:
    """A second name for the file that is appended to, which shows how far it got if it is taken away."""
    return f"{temp}.link"


def placed(store: Store, file: Staged) -> Staged:
    """With the place at which it would be appended now."""
    if file.if_exists != "append":
        return file
    if (offset := store.size(file.path) or 0) and store.has_links:
        store.link(file.path, _second_name(file.temp))
    return replace(file, offset=offset)


def discard(store: Store, temp: str) -> None:
    store.remove(temp)
    if store.has_links:
        store.remove(_second_name(temp))


def in_the_way(path: str) -> Misconfigured:
    return Misconfigured(
        f"the file {path} exists already",
        "Move it away, or give each file a name of its own, with #JOB_ORDER# or a job's #JOB_ID#, or change if_exists.",
    )


def is_staged(store: Store, file: Staged) -> bool:
    if store.exists(str(file.temp)):
        return True
    directory = store.address.directory
    is_another = file.volume not in (None, store.volume()) and not store.exists(_waiver(file))
    if is_another or not store.has_directory(directory):
        raise FileNotFoundError(
            f"a file is under way in {directory}, which is missing or is another directory now. Mount its disk, "
            f"or if that is gone for good or the file has arrived, create the empty file {_waiver(file)}"
        )
    return False


def _waiver(file: Staged) -> str:
    return f"{file.temp}.gone"


def publish(store: Store, file: Staged, data: bytes | None, *, again: bool) -> None:
    """`data` is the staged file's bytes, if they are at hand. `again` means that an attempt may have been made."""
    if file.temp is None:
        assert data is not None or not file.size
        store.put(file.path, data or b"")
    elif is_staged(store, file):
        try:
            if not (file.offset and _append(store, file, data, again)):
                _rename(store, file)
        except (FileNotFoundError, Misconfigured, Diverged):
            if is_staged(store, file):  # Else another worker has finished it meanwhile.
                raise
    reach(Point.FILE_PUBLISHED)
    if file.if_exists == "append" and store.has_links:
        store.remove(_second_name(file.temp))


def _rename(store: Store, file: Staged) -> None:
    taken = (
        store.size(file.path) if file.if_exists == "append" else file.if_exists == "fail" and store.exists(file.path)
    )
    if taken:
        raise in_the_way(file.path)
    store.rename(str(file.temp), file.path)


def _append(store: Store, file: Staged, data: bytes | None, again: bool) -> bool:
    """False if the file was taken away without any of these rows, which then begin a new one."""
    temp, size = str(file.temp), store.size(file.path) or 0
    if file.offset <= size <= file.final_size:
        for start in range(file.head, file.size, _PIECE):
            piece = store.part(temp, start, _PIECE) if data is None else data[start : start + _PIECE]
            offset = file.offset + start - file.head
            if size > offset and not _has_begun(store, file.path, offset, piece):
                raise _changed(file)
            reach(Point.FILE_APPENDING)
            try:
                store.write_at(file.path, offset, piece)
            except FileNotFoundError:
                if again or offset > file.offset:
                    raise
                return False
        if store.system.check_size and (kept := store.size(file.path)) and kept < file.final_size:
            raise OSError(f"the server has kept only a part of {file.path} when rows were appended to it")
        reach(Point.FILE_APPENDED)
    elif size < file.offset and (not again or store.size(_second_name(temp)) == file.offset):
        return False
    elif size > file.final_size or store.size(_second_name(temp)) != file.final_size:
        raise _changed(file)
    store.remove(temp)
    return True


def _has_begun(store: Store, path: str, offset: int, rest: bytes) -> bool:
    """Whether the bytes after the offset are the first of these, and not another writer's."""
    with suppress(PermissionError):  # Some servers take files and hand none out.
        tail = store.part(path, offset, len(rest))
        # After a loss of power a file can have its new size, and zeros where bytes were not yet written.
        return rest.startswith(tail) or all(got in (0, own) for got, own in zip(tail, rest, strict=False))
    return True


def _changed(file: Staged) -> Diverged:
    return Diverged(
        f"{file.path} was taken away or changed while rows were added to it after byte {file.offset:,}",
        f"The rows are in {file.temp}. If the receiver has them all, delete that. Else put the file back as it was.",
    )
