"""Between streams of bytes and the file objects that libraries want."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def as_file(chunks: Iterable[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Stream(chunks))


class Outlet(io.BytesIO):
    """Hands on what has been written, and goes on counting."""

    _gone = 0

    def tell(self) -> int:
        return self._gone + super().tell()

    def drained(self) -> bytes:
        data, self._gone = self.getvalue(), self.tell()
        self.truncate(io.BytesIO.seek(self, 0))
        return data


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(8) + data


def frames(file: IO[bytes]) -> Iterator[bytes]:
    while size := int.from_bytes(file.read(8)):
        yield file.read(min(size, 2**31))  # A damaged length must not be taken at its word.
