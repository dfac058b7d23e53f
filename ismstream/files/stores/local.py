"""A folder on this host."""

import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path

from ismstream.files.stores.store import CHUNK, Stamp, Store


def _sync(directory: Path) -> None:
    """A new or changed name survives a loss of power only once its directory is synced."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore(Store):
    has_links = True

    def size(self, path: str) -> int | None:
        try:
            return Path(path).stat().st_size
        except FileNotFoundError:
            return None

    def read(self, path: str) -> Generator[bytes]:
        return self.read_from(path, 0)

    def read_from(self, path: str, offset: int) -> Generator[bytes]:
        with Path(path).open("rb") as file:
            file.seek(offset)
            while chunk := file.read(CHUNK):
                yield chunk

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with Path(path).open("wb") as file:
            if self.system.permissions is not None:  # Before any row can be read.
                os.fchmod(file.fileno(), self.system.permissions)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        _sync(Path(path).parent)

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        self.write_from(path, offset, [data])

    def write_from(self, path: str, offset: int, chunks: Iterable[bytes]) -> None:
        with Path(path).open("r+b") as file:
            file.seek(offset)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def rename(self, path: str, new: str) -> None:
        Path(path).replace(new)
        for directory in dict.fromkeys([Path(new).parent, Path(path).parent]):
            _sync(directory)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            Path(path).unlink()
            _sync(Path(path).parent)

    def names(self, directory: str) -> list[str]:
        return [path.name for path in Path(directory).iterdir() if path.is_file()]

    def stamp(self, path: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return (about := Path(path).stat()).st_size, about.st_mtime
        return None

    def modified(self, path: str) -> float | None:
        return Path(path).stat().st_mtime

    def volume(self) -> int | None:
        directory = Path(self.address.directory)
        return directory.stat().st_ino if directory.is_dir() else None  # A device's number can change at a boot.

    def has_directory(self, path: str) -> bool:
        return Path(path).is_dir()

    def make_directory(self, path: str) -> None:
        Path(path).mkdir()
        _sync(Path(path).parent)

    def set_permissions(self, path: str, permissions: int) -> None:
        Path(path).chmod(permissions)

    def link(self, path: str, alias: str) -> None:
        with suppress(OSError):  # Some file systems have no links.
            Path(alias).hardlink_to(path)
