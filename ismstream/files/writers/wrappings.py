"""A file of any format inside a zip archive, a PGP message, or both."""

import io
import posixpath
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO

import pyarrow as pa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ismstream.config.format import Format
from ismstream.config.pgp import Pgp
from ismstream.files import pgp
from ismstream.files.streams import Outlet, as_file, framed, frames
from ismstream.files.writers.writer import Content, Encoded, FileWriter, Pieces, Sums
from ismstream.model.errors import Diverged
from ismstream.model.parameters import Parameters
from ismstream.model.suffixes import without_pgp

_SMALL = 32 * 2**20  # Not every reader knows ZIP64, so it is kept for files that may need it.


class _Unseekable(Outlet):
    def seek(self, *_: int) -> int:
        raise io.UnsupportedOperation


def _zipped(chunks: Iterator[bytes], member: str) -> Iterator[bytes]:
    start, size, outlet = list[bytes](), 0, _Unseekable()
    while size <= _SMALL and (chunk := next(chunks, None)) is not None:
        start.append(chunk)
        size += len(chunk)
    about = zipfile.ZipInfo(member, time.localtime()[:6])
    about.compress_type, about.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
    with zipfile.ZipFile(outlet, "w") as archive, archive.open(about, "w", force_zip64=size > _SMALL) as file:
        for chunk in chain(start, chunks):
            file.write(chunk)
            yield outlet.drained()
    yield outlet.drained()


class WrappingWriter(FileWriter):
    """With PGP a job's pieces are encrypted too, by a key of the job's own, since they lie on the partner's server."""

    def __init__(self, layout: Format, inner: FileWriter, keys: Pgp | None, work_key: str | None) -> None:
        super().__init__(layout, inner.zone, ascii_mode=False)
        self._inner = inner
        self._keys = keys
        # The same bytes always give the same result, as the repeat of an append needs.
        self._cipher = AESSIV(bytes.fromhex(work_key)) if work_key else None

    def encode(self, rows: pa.Table) -> Encoded:
        return self._inner.encode(rows)

    def _wrapped(self, chunks: Iterable[bytes], parameters: Parameters) -> Iterator[bytes]:
        name, chunks = posixpath.basename(str(parameters.get("TGT_FILE_NAME") or "rows")), iter(chunks)
        if self.layout.compression == "zip":
            member = without_pgp(name) if self._keys else name
            member = member[:-4] if member.lower().endswith(".zip") else member
            suffix = "dat" if self.layout.type in ("fixed", "delimited") else self.layout.type
            chunks = _zipped(chunks, member if "." in member else f"{member}.{suffix}")
        return pgp.encrypted(chunks, self._keys, name) if self._keys else chunks

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return Content(b"", b"".join(self._wrapped(self._inner.content(rows, records, parameters), parameters)))

    @property
    def is_rewritten(self) -> bool:
        return True

    def piece(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        piece, cipher = self._inner.piece(rows, records, parameters), self._cipher
        return Content(*(part and framed(cipher.encrypt(part, None)) for part in piece)) if cipher else piece

    def head_test(self, head: bytes) -> Callable[[bytes], bool] | None:
        if self._cipher is None:
            return self._inner.head_test(head)
        return super().head_test(head)

    def sums(self, rows: pa.Table) -> Sums:
        return self._inner.sums(rows)

    def _opened(self, pieces: IO[bytes], cipher: AESSIV) -> Iterator[bytes]:
        try:
            for frame in frames(pieces):
                yield cipher.decrypt(frame, None)
        except InvalidTag:
            raise Diverged("the job's work file was changed", "Run a new job.") from None

    def whole(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        cipher = self._cipher
        plain: Pieces = (lambda: as_file(self._opened(pieces(), cipher))) if cipher else pieces
        return self._wrapped(self._inner.whole(plain, parameters, sums), parameters)
