"""Finds, copies, renames and deletes a job's files, without reading rows. An agent offers the same operations."""

import posixpath
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ismstream.config.project import Settings
from ismstream.files import publication
from ismstream.files.connection import StoreConnection
from ismstream.files.names import locate, matches, temp_path
from ismstream.files.publication import Staged
from ismstream.files.stores.store import Stamp, Store
from ismstream.model.admission import Admission
from ismstream.model.errors import BadRow, Misconfigured, Unavailable
from ismstream.model.faults import Point, reach

OPERATIONS = ("probe", "find", "look", "remove", "aim", "copy", "place", "publish", "discard")
Convert = Callable[[Generator[bytes]], Generator[bytes]]
MAX_FILES = 10_000
LEAVE_ALONE = "Have the receiver leave .ismstream-*.tmp alone, or set the system's temp_directory. Then run a new job."
_CLOCK_DOUBT = 86400  # Some servers give local time for UTC.


@dataclass(frozen=True)
class SourceFile:
    system: str
    name: str
    server: str
    path: str
    url: str
    size: int
    modified: float | None
    age: float  # for which it has certainly not changed

    @property
    def stamp(self) -> tuple[int, float | None]:
        return self.size, self.modified


@dataclass(frozen=True)
class TargetFile:
    system: str
    name: str
    tag: Annotated[str, Field(pattern=r"^[\w-]{1,80}$")]  # of its temporary name
    if_exists: Literal["fail", "overwrite", "append"]
    permissions: Annotated[int, Field(ge=0, le=0o777)] | None = None
    transfer_mode: Literal["binary", "ascii"] | None = None
    # What `aim` has found out. The last three are for the caller alone.
    server: str | None = None
    volume: int | None = None
    path: str = ""
    temp: str = ""
    url: str = ""


def _url(store: Store, path: str) -> str:
    return f"{store.address}/{path.lstrip('/')}"


def _with_lf(chunks: Iterator[bytes], file: SourceFile) -> Iterator[bytes]:
    """What a download in ascii mode makes of a file. It is fetched in binary mode, so that its size can be checked."""
    held = b""
    for chunk in chunks:
        if b"\0" in chunk:
            raise Misconfigured(f"{file.path} is no text, and ascii mode would damage it", "Set transfer_mode: binary.")
        text = (held + chunk).removesuffix(b"\r")
        held = b"\r" * (held + chunk).endswith(b"\r")
        yield text.replace(b"\r\n", b"\n")
    yield held


def write_if_admitted(admit: Admission, write: Callable[[Iterator[bytes]], None], chunks: Iterator[bytes]) -> None:
    """Opening a file empties it, so `admit` is held until the store has done that and asks for the bytes."""
    with ExitStack() as opening:
        opening.enter_context(admit())

        def once_open() -> Iterator[bytes]:
            opening.close()
            yield from chunks

        write(once_open())


class FileTransfer:
    """Keeps one connection to each system of files. Every operation can be repeated after a crash."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        progress: Callable[[int], None] = lambda _: None,
        admit: Admission = nullcontext,
    ) -> None:
        """`progress` is told the bytes that a copy has at its target, and raises to end it. `admit` lets it begin."""
        self._admit = admit
        self._settings = settings
        self._folder = folder
        self._progress = progress
        self._connections: dict[object, StoreConnection] = {}

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def connection(self, system: str, target: TargetFile | None = None) -> StoreConnection:
        """Reading and writing have a connection each."""
        if not self._settings.is_store(system):
            known = ", ".join(filter(self._settings.is_store, self._settings.systems)) or "none"
            raise Misconfigured(f"there is no system {system} that holds files", f"The systems are: {known}.")
        own = {name: getattr(target, name, None) for name in ("permissions", "transfer_mode")}
        if (key := (system, target is None, *own.values())) not in self._connections:
            changes = {name: value for name, value in own.items() if value is not None}
            self._connections[key] = StoreConnection(
                system, self._settings.store(system).model_copy(update=changes), self._folder
            )
        return self._connections[key]

    def writing(self, target: TargetFile) -> AbstractContextManager[Store]:
        return self.connection(target.system, target).use(target.server)

    def probe(self, system: str) -> str:
        with self.connection(system).use() as store:
            return store.address.key

    def _described(self, store: Store, system: str, name: str) -> SourceFile | None:
        if (stamp := store.stamp(path := locate(store, name))) is None:
            return None
        (size, modified), doubt = stamp, 0 if store.address.scheme == "file" else _CLOCK_DOUBT
        age = max(0, time.time() - modified - doubt) if modified else 0
        return SourceFile(system, name, store.address.key, path, _url(store, path), size, modified, age)

    def find(self, system: str, pattern: str) -> tuple[list[SourceFile], str]:
        """The files in the order of their names, and where they were looked for. A wildcard takes no hidden file."""
        directory, last = posixpath.split(pattern)
        with self.connection(system).use() as store:
            path, names = locate(store, pattern), [last]
            if re.search("[*?]", last):
                listed = store.names(posixpath.dirname(path)) if store.has_directory(posixpath.dirname(path)) else []
                names = sorted({name for name in listed if matches(name, last)})
            if len(names) > MAX_FILES:
                raise Misconfigured(
                    f"{len(names):,} files match {path}", f"A job takes {MAX_FILES:,}. Narrow the name."
                )
            for name in names:
                name.encode()
            found = (self._described(store, system, posixpath.join(directory, name)) for name in names)
            return [file for file in found if file], path

    def listing(self, system: str, pattern: str, marker: str | None) -> tuple[dict[str, Stamp], dict[str, Stamp]]:
        """The files that match, and the markers by the names of their files."""
        directory, last = posixpath.split(pattern)
        with self.connection(system).use() as store:
            if not store.has_directory(path := posixpath.dirname(locate(store, pattern))):
                raise FileNotFoundError(f"the directory {path} is not there")
            listed = store.listing(path, lambda name: matches(name.removesuffix(marker or ""), last))
        files, markers = dict[str, Stamp](), dict[str, Stamp]()
        for name, stamp in listed.items():
            own = name.removesuffix(marker or "")
            (files if own == name else markers)[posixpath.join(directory, own)] = stamp
        return files, markers

    def named(self, system: str, name: str) -> SourceFile | None:
        with self.connection(system).use() as store:
            return self._described(store, system, name)

    def put(self, file: SourceFile, data: bytes) -> None:
        with self.connection(file.system).use(file.server) as store:
            store.put(locate(store, file.name), data)

    def has_moved(self, file: SourceFile, new: str) -> bool:
        """Where a rename is a copy, the file may be under both names."""
        with self.connection(file.system).use(file.server) as store:
            is_there = store.exists(locate(store, new))
            return is_there and (store.keeps_times or store.stamp(locate(store, file.name)) != file.stamp)

    def move(self, file: SourceFile, new: str) -> SourceFile | None:
        """If another file has just taken its place, that one is moved back, and returned."""
        with self.connection(file.system).use(file.server) as store:
            path, new = locate(store, file.name), locate(store, new)
            store.ensure_directory(posixpath.dirname(new))
            store.rename(path, new)
            moved = store.stamp(new) or file.stamp
            if (moved == file.stamp if store.keeps_times else moved[0] == file.size) or store.exists(path):
                return None
            store.rename(new, path)
            return self._described(store, file.system, file.name)

    def look(self, file: SourceFile) -> SourceFile | None:
        with self.connection(file.system).use(file.server) as store:
            return self._described(store, file.system, file.name)

    def read(self, file: SourceFile, offset: int = 0) -> Generator[bytes]:
        """Raises Unavailable in place of its end if the file has changed, so that no half record passes for whole."""
        with self.connection(file.system).use(file.server) as store:
            with closing(store.read_from(locate(store, file.name), offset)) as chunks:
                for chunk in chunks:
                    if (offset := offset + len(chunk)) > file.size:
                        break
                    yield chunk
            now = self._described(store, file.system, file.name)
        if now is None or now.stamp != file.stamp:
            raise Unavailable(f"{file.path} changed while it was read", "Raise source.settle.")
        if offset != file.size:
            raise Unavailable(f"{file.system} has sent {offset:,} of the {file.size:,} bytes of {file.path}")

    def remove(self, file: SourceFile) -> None:
        with self.connection(file.system).use(file.server) as store:
            store.remove(locate(store, file.name))

    def aim(self, target: TargetFile, in_pieces: bool, makes_directory: bool) -> TargetFile:
        """Choose the server, and refuse what could not be published."""
        with self.writing(target) as store:
            path, temp = self._paths(store, target)
            if not (makes_directory or store.has_directory(posixpath.dirname(path))):
                raise Misconfigured(f"{target.system} has no directory for {path}", "Create it, or correct the name.")
            lacking = store.lacks()
            if "rename" in lacking and store.system.rename:
                remedy = "Allow renames on the server, or accept that with rename: false on the system."
                raise Misconfigured(f"{target.system} cannot rename, so a receiver could see half a file", remedy)
            if (in_pieces and temp == path) or (target.if_exists == "append" and ("append" in lacking or temp == path)):
                remedy = "Write to a folder, and send the file on with a direct transfer."
                raise Misconfigured(f"{target.system} cannot append to a file", remedy)
            if target.if_exists == "fail" and store.exists(path):
                raise publication.in_the_way(path)
            for directory in {posixpath.dirname(path), posixpath.dirname(temp)}:
                store.ensure_directory(directory)
            found = {"server": store.address.key, "volume": store.volume(), "url": _url(store, path)}
            return replace(target, path=path, temp=temp, **found)  # type: ignore[arg-type]

    def can_append(self, target: TargetFile) -> bool:
        with self.writing(target) as store:
            return "append" not in store.lacks()

    def stage_empty(self, target: TargetFile) -> None:
        with self.writing(target) as store:
            store.put(self._paths(store, target)[1], b"")

    def _paths(self, store: Store, target: TargetFile) -> tuple[str, str]:
        path = locate(store, target.name)
        return path, temp_path(store, path, target.tag) if store.system.rename else path

    def copy(self, file: SourceFile, target: TargetFile, resume: bool) -> int:
        """To the target's temporary name. Returns the size that it has there."""
        return self.copy_through(None, file, target, resume)

    def copy_through(self, convert: Convert | None, file: SourceFile, target: TargetFile, resume: bool) -> int:
        with self.writing(target) as store:
            path, temp = self._paths(store, target)
            is_exact, as_text = len(store.forms) == 1, self.connection(file.system).system.transfer_mode == "ascii"
            can_resume = resume and is_exact and not (as_text or convert) and temp != path and store.system.check_size
            offset = (store.size(temp) or 0) if can_resume and "append" not in store.lacks() else 0
            offset, breaks, pairs = offset if offset <= file.size else 0, 0, 0

            done = offset

            def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
                nonlocal breaks, pairs, done
                before = b""
                for chunk in _with_lf(chunks, file) if as_text else chunks:
                    self._progress(done)
                    reach(Point.JOB_COPYING)
                    yield chunk
                    done += len(chunk)
                    if not is_exact:
                        breaks, pairs = breaks + chunk.count(b"\n"), pairs + (before + chunk).count(b"\r\n")
                        before = chunk[-1:]

            with closing(self.read(file, offset)) as read, closing(convert(read) if convert else read) as chunks:
                try:
                    write = partial(store.write_from, temp, offset) if offset else partial(store.write, temp)
                    write_if_admitted(self._admit, write, counted(chunks))
                except BadRow:  # What was decrypted so far is not to be trusted.
                    with suppress(OSError):
                        store.remove(temp)
                    raise
                except PermissionError:
                    if not offset:
                        raise
                    store.remove(temp)  # Some servers know REST for downloads alone.
                    raise OSError(f"the server does not let {temp} be continued") from None
            store.seal(temp, [done - pairs, done - pairs + breaks])
            return done if is_exact or not store.system.check_size else store.size(temp) or 0

    def staged(self, store: Store, target: TargetFile, size: int, head: int = 0, offset: int = 0) -> Staged:
        path, temp = self._paths(store, target)
        return Staged(store.address.key, temp, path, target.if_exists, size, head, offset, target.volume)

    def place(self, target: TargetFile) -> int:
        """The offset at which it will be appended. From now on, a temporary file that is gone has been published."""
        with self.writing(target) as store:
            file = self.staged(store, target, 0)
            if not publication.is_staged(store, file):
                raise Misconfigured(
                    f"the temporary file {file.temp} is gone",
                    LEAVE_ALONE,
                )
            return publication.placed(store, file).offset

    def publish(self, target: TargetFile, size: int, head: int, offset: int, again: bool) -> None:
        with self.writing(target) as store:
            if store.system.rename:
                publication.publish(store, self.staged(store, target, size, head, offset), None, again=again)

    def discard(self, target: TargetFile) -> None:
        with self.writing(target) as store:
            if store.system.rename:
                publication.discard(store, self._paths(store, target)[1])
