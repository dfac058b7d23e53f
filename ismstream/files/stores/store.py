"""One connection to a place that keeps files: the contract that every kind of store fills."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from typing import ClassVar, Literal

from ismstream.config.stores import Address, StoreSystem

CHUNK = 2**18
Form = Callable[[bytes], bytes]
Stamp = tuple[int, float | None]  # a file's size, and when it was last changed
Ability = Literal["rename", "append", "offset"]


class Store(ABC):
    """The constructor connects. Paths have `/` between their parts.

    A missing file raises FileNotFoundError and a refusal PermissionError, which stops the service.
    Any other OSError is retried on a new connection.
    """

    has_links: ClassVar[bool] = False
    keeps_times: ClassVar[bool] = True  # A rename leaves `modified` as it is.

    def __init__(self, system: StoreSystem, address: Address) -> None:
        self.system = system
        self.address = address

    @abstractmethod
    def size(self, path: str) -> int | None:
        """None only if the file is certainly not there."""

    @abstractmethod
    def read(self, path: str) -> Generator[bytes]:
        """The bytes as they are stored. The reader may close it early."""

    @abstractmethod
    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Create or replace a file, as durably as the store can."""

    @abstractmethod
    def rename(self, path: str, new: str) -> None:
        """In one step, replacing any file of the new name."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A missing file is no error."""

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        """Write into a file that has `offset` bytes, or those and a first part of `data`."""
        raise PermissionError("this store cannot append")

    def read_from(self, path: str, offset: int) -> Generator[bytes]:
        """Worth replacing if the store can seek."""
        with closing(self.read(path)) as chunks:
            for chunk in chunks:
                if rest := chunk[offset:]:
                    yield rest
                offset = max(0, offset - len(chunk))

    def write_from(self, path: str, offset: int, chunks: Iterable[bytes]) -> None:
        """Go on with a file that has `offset` bytes. Worth replacing if the store can stream."""
        for chunk in chunks:
            self.write_at(path, offset, chunk)
            offset += len(chunk)

    def names(self, directory: str) -> list[str]:
        """Of the files in a directory. Only wildcards need it."""
        raise PermissionError("this store cannot list a directory")

    def listing(self, directory: str, wanted: Callable[[str], bool]) -> dict[str, Stamp]:
        """Of the wanted files in a directory, for `watch`. Worth replacing if one request can tell it all."""
        stamps = {name: self.stamp(posixpath.join(directory, name)) for name in filter(wanted, self.names(directory))}
        return {name: stamp for name, stamp in stamps.items() if stamp}

    def stamp(self, path: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return None if (size := self.size(path)) is None else (size, self.modified(path))
        return None

    def modified(self, path: str) -> float | None:
        """In seconds since 1970 by the server's clock, or None if it does not say."""
        return None

    def volume(self) -> int | None:
        """Changes if the system's directory is another than before, as on an empty mount point."""
        return None

    def exists(self, path: str) -> bool:
        return self.size(path) is not None

    def has_directory(self, path: str) -> bool:
        return True

    def make_directory(self, path: str) -> None:
        """Its parent exists. Called only if `has_directory` says no."""
        raise PermissionError("this store cannot make a directory")

    def set_permissions(self, path: str, permissions: int) -> None:
        raise PermissionError("this store has no permissions")

    def link(self, path: str, alias: str) -> None:  # noqa: B027
        """Give a file a second name, unless that is taken. It is called only with `has_links`."""

    def lacks(self) -> set[Ability]:
        """Found out without a change. Without `offset`, two calls of `write_at` must not overlap."""
        return {"append"} if type(self).write_at is Store.write_at else set()

    def is_alive(self) -> bool:
        """Asked after a pause, in which a server may have hung up."""
        return True

    def close(self) -> None:  # noqa: B027
        """Never raises."""

    @property
    def forms(self) -> list[Form]:
        """What `write` may make of the bytes that it is given."""
        return [bytes]

    def part(self, path: str, offset: int, count: int) -> bytes:
        found = bytearray()
        with closing(self.read_from(path, offset)) as chunks:
            while len(found) <= count and (chunk := next(chunks, b"")):
                found += chunk
        return bytes(found[:count])

    def ensure_directory(self, path: str) -> None:
        if path.strip("/.") and not self.has_directory(path):
            self.ensure_directory(posixpath.dirname(path.rstrip("/")))
            try:
                self.make_directory(path)
            except OSError:
                if not self.has_directory(path):  # Else another worker was first.
                    raise

    def put(self, path: str, data: bytes) -> None:
        """Write a whole file, check its size and set its permissions."""
        self.ensure_directory(posixpath.dirname(path))
        self.write(path, [data])
        self.seal(path, [len(form(data)) for form in self.forms])

    def seal(self, path: str, sizes: list[int]) -> None:
        """Check that a file which was just written has one of these sizes, and set its permissions."""
        if self.system.check_size and (size := self.size(path)) not in sizes:
            found = "does not show it" if size is None else f"has {size:,}"
            raise OSError(f"a file of {sizes[0]:,} bytes was sent to {posixpath.dirname(path)}, and the server {found}")
        if self.system.permissions is not None:
            self.set_permissions(path, self.system.permissions)
