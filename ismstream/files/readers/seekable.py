"""For the formats that have their index at their end, and so cannot be read as a stream."""

import io
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from ismstream.files.readers.reader import Damaged
from ismstream.model.columns import shown
from ismstream.model.errors import Unavailable

_CHUNK = 2**20
_ANY_RATIO, _RATIO = 100 * 2**20, 500  # Above that size, an archive may unpack to so many times its own.
_MEMBERS = 10_000


class _Encrypted(io.RawIOBase):
    """A temporary file under a key that only this process has, since what it holds may have come encrypted."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._key = algorithms.AES(os.urandom(32))

    def cipher(self, position: int) -> CipherContext:
        cipher = Cipher(self._key, modes.CTR((position // 16).to_bytes(16))).encryptor()
        cipher.update(bytes(position % 16))
        return cipher

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self.cipher(self._file.tell()).update(self._file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def seekable_copy(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as stored:
        cipher = (copy := _Encrypted(stored)).cipher(0)
        while chunk := file.read(_CHUNK):
            try:
                stored.write(cipher.update(chunk))
                stored.flush()
            except OSError as error:
                cause = f"a temporary file in {tempfile.gettempdir()} cannot be written: {error.strerror}"
                raise Unavailable(cause, "Make room there, or set TMPDIR.") from error
        stored.seek(0)
        yield io.BufferedReader(copy)


def open_zip(file: IO[bytes], kind: str) -> zipfile.ZipFile:
    """Refuses by the index alone. `zipfile` never unpacks more than that states."""

    def refuse(cause: str, remedy: str = "Have it sent again.") -> Damaged:
        return Damaged(cause, remedy, place="the zip index")

    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise refuse(f"the file is not {kind}, or not whole: {error}") from None
    members, size = archive.infolist(), file.seek(0, os.SEEK_END)
    if len(members) > _MEMBERS:
        raise refuse(f"it lists {len(members):,} files, and the limit is {_MEMBERS:,}", "Split the archive.")
    if (unpacked := sum(member.file_size for member in members)) > max(_ANY_RATIO, _RATIO * size):
        cause = f"{size:,} bytes would unpack to {unpacked:,}. Above 100 MB, the limit is {_RATIO} times the archive"
        raise refuse(cause, "If the file is genuine, unpack it first.")
    for member in members:
        parts = member.filename.replace("\\", "/").split("/")
        if ".." in parts or not parts[0]:
            raise refuse(f"the name {shown(member.filename)} leads out of the archive")
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            cause = f"{shown(member.filename)} has a password, or a compression other than deflate"
            raise refuse(cause, "Have it sent as a plain zip file, and encrypt that with PGP.")
    return archive
