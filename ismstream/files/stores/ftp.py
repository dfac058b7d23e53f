"""An FTP or FTPS server."""

import ftplib
import posixpath
import re
import socket
import ssl
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from ismstream.config.stores import Address, StoreSystem
from ismstream.files.stores.ftp_client import Client, is_denial, replies
from ismstream.files.stores.store import CHUNK, Ability, Form, Stamp, Store
from ismstream.model.errors import Misconfigured

_SAME_MINUTE = 61
_NOWHERE = "ismstream-no-such-directory/file"


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _with_crlf(data: bytes) -> bytes:
    return _with_lf(data).replace(b"\n", b"\r\n")


def _as_ascii(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_cr = False
    for chunk in filter(None, chunks):
        yield _with_crlf(chunk)[after_cr and chunk.startswith(b"\n") :]
        after_cr = chunk.endswith(b"\r")


def size_in_listing(lines: Iterable[str], name: str, date_format: str) -> int | None:
    """From a LIST in the manner of Unix or of Windows. Of the date's layout only the number of words counts."""
    date = r"\s+".join([r"\S+"] * len(date_format.split()))
    unix = re.compile(rf"[-dl]\S{{9,10}}\s+\d+(?>(?:\s+\S+){{1,2}}\s+(\d+)\s+){date} (.+)")
    windows = re.compile(r"[\d/.-]{8,10}\s+[\d:]+ ?(?:[AP]M)?\s+(?:<DIR>|([\d,]+))\s+(.+)")
    doubtful = None
    for line in (line for line in lines if line.endswith(f" {name}")):
        found = unix.fullmatch(line) or windows.fullmatch(line)
        if found and found[2] == name:
            return int((found[1] or "0").replace(",", ""))
        # Another file's name may end in this one, but a word of a date in front of it means a wrong layout.
        if not found or re.fullmatch(r"(\S*\d\S* +)+", found[2].removesuffix(name)):
            doubtful = line
    if doubtful:
        raise Misconfigured(
            f"the server lists {doubtful!r}, which does not have the date as {date_format!r}",
            "Set the system's list_date_format to as many words as stand between the size and the name.",
        )
    return None


class FtpStore(Store):
    def __init__(self, system: StoreSystem, address: Address) -> None:
        super().__init__(system, address)
        self._client: Client | None = None
        self._has_size = True
        # For each file of the last listing: its line, since when it has that, its stamp, and when that was asked for.
        self._listed: dict[tuple[str, str], tuple[str | None, float, Stamp | None, float]] = {}
        with replies():
            self._home = self._ftp.pwd()

    @property
    def _ftp(self) -> Client:
        if self._client is None:
            self._client = Client(self.system, self.address)
            self._client.voidcmd("TYPE I")
            if self.system.name_encoding == "utf-8":
                with suppress(ftplib.error_perm):
                    self._client.sendcmd("OPTS UTF8 ON")
        return self._client

    def _full(self, path: str) -> str:
        if re.search("[\r\n\0]", path):
            raise PermissionError(f"the name {path!r} holds a line break")
        return posixpath.join(self._home, path)

    @contextmanager
    def _transfer(self, command: str, offset: int | None = None) -> Iterator[socket.socket]:
        ftp = self._ftp
        connection = ftp.transfercmd(command, offset)
        try:
            with connection:
                yield connection
                if isinstance(connection, ssl.SSLSocket):
                    with suppress(ssl.SSLError, ConnectionError):  # The reply says whether it is whole.
                        connection.unwrap()
        except BaseException as error:
            try:
                if isinstance(error, ConnectionError | ssl.SSLError):
                    ftp.voidresp()  # It names the cause, such as a full disk.
            finally:
                self.close()  # Servers differ in how many replies follow a broken transfer.
            raise
        ftp.voidresp()

    def _send(self, command: str, chunks: Iterable[bytes], offset: int | None = None) -> None:
        with self._transfer(command, offset) as connection:
            for chunk in chunks:
                for start in range(0, len(chunk), CHUNK):  # The timeout is for each call.
                    connection.sendall(memoryview(chunk)[start : start + CHUNK])

    def _receive(self, command: str, offset: int | None = None) -> Generator[bytes]:
        with self._transfer(command, offset) as connection:
            while chunk := connection.recv(CHUNK):
                yield chunk

    def size(self, path: str) -> int | None:
        with replies():
            if self._has_size:
                try:
                    return self._ftp.size(self._full(path))
                except ftplib.error_perm as reply:
                    if not is_denial(reply):
                        return self._size_after_550(path)
                    self._has_size = False
            return self._listed_size(*posixpath.split(self._full(path)))

    def _size_after_550(self, path: str) -> int | None:
        """A server also answers so for a file that it cannot or may not look at, so a second command must agree."""
        try:
            if not self._can_rename_from(path) or self.has_directory(path):
                return None
        except ftplib.error_perm:  # Without renames there is no temporary file whose absence would prove anything.
            return None
        with suppress(ftplib.error_perm):
            return self._ftp.size(self._full(path))
        if (listed := self._listed_size(*posixpath.split(self._full(path)))) is not None:
            return listed
        if not self._can_rename_from(path):  # It has been taken away meanwhile.
            return None
        raise PermissionError(f"the server has {path}, and does not give its size. Set check_size: false")

    def _listed_size(self, directory: str, name: str) -> int | None:
        if not self.has_directory(directory):
            return None
        for command in ("LIST -a", "LIST"):  # Unix hides a name that begins with a dot, and others know no -a.
            with suppress(ftplib.error_perm):
                text = b"".join(self._receive(command)).decode(self.system.name_encoding, "replace")
                return size_in_listing(re.split("\r?\n", text), name, self.system.list_date_format)
        raise PermissionError(
            f"the server allows neither SIZE nor LIST in {directory}. With check_size: false only append needs them"
        )

    def exists(self, path: str) -> bool:
        try:
            return super().exists(path)
        except PermissionError:
            if self.system.check_size:
                raise
        with replies():
            return self._can_rename_from(path)

    def _can_rename_from(self, path: str) -> bool:
        try:
            self._ftp.sendcmd(f"RNFR {self._full(path)}")
        except ftplib.error_perm as reply:
            if is_denial(reply):
                raise
            return False
        return True

    def read(self, path: str) -> Generator[bytes]:
        return self.read_from(path, 0)

    def read_from(self, path: str, offset: int) -> Generator[bytes]:
        try:
            with replies():
                if offset and self._denies("REST 0"):
                    yield from super().read_from(path, offset)
                else:
                    yield from self._receive(f"RETR {self._full(path)}", offset or None)
        except PermissionError:
            self._require(path)
            raise

    def _require(self, path: str) -> None:
        if not self.exists(path):
            raise FileNotFoundError(f"{path} is not there")

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with replies():
            if self.system.transfer_mode == "binary":
                self._send(f"STOR {self._full(path)}", chunks)
                return
            self._ftp.voidcmd("TYPE A")
            try:
                self._send(f"STOR {self._full(path)}", _as_ascii(chunks))
            finally:
                if self._client is not None:
                    self._client.voidcmd("TYPE I")

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        size = self.size(path)
        if size is None:  # A server would create it, with zeros up to the offset.
            raise FileNotFoundError(f"{path} is not there")
        with replies():
            if not self._denies("REST 0"):
                with suppress(ftplib.error_perm, ftplib.error_temp):  # Some know REST for downloads alone.
                    self._send(f"STOR {self._full(path)}", [data], offset)
                    return
                self._denies("REST 0")
                size = self.size(path) or 0
            if size < offset:
                raise FileNotFoundError(f"{path} is not there")
            self._send(f"APPE {self._full(path)}", [data[size - offset :]])

    def write_from(self, path: str, offset: int, chunks: Iterable[bytes]) -> None:
        with replies():
            if self._denies("REST 0"):
                self._send(f"APPE {self._full(path)}", chunks)
            else:
                self._send(f"STOR {self._full(path)}", chunks, offset)

    def names(self, directory: str) -> list[str]:
        """Directories may be among them, and have no size."""
        if not self.has_directory(directory):
            raise FileNotFoundError(f"{directory} is not there")
        with replies():
            try:
                text = b"".join(self._receive("NLST")).decode(self.system.name_encoding, "surrogateescape")
            except (ftplib.error_perm, ftplib.error_temp) as reply:
                if re.search("no files|not found|no such", str(reply), re.IGNORECASE):  # An empty directory.
                    return []
                raise
        names = [posixpath.basename(line) for line in re.split("\r?\n", text) if line]
        return [name for name in names if self._has_size or not self.has_directory(posixpath.join(directory, name))]

    def listing(self, directory: str, wanted: Callable[[str], bool]) -> dict[str, Stamp]:
        """LIST gives times to the minute. So a file is asked about until its line has been the same for longer."""
        names, lines, now = set(filter(wanted, self.names(directory))), dict[str, str](), time.monotonic()
        with replies(), suppress(ftplib.error_perm):
            text = b"".join(self._receive("LIST")).decode(self.system.name_encoding, "surrogateescape") if names else ""
            for line in re.split("\r?\n", text):
                endings = (line[space.end() :] for space in re.finditer(" ", line))
                lines[next((ending for ending in endings if ending in names), "")] = line
        listed = {}
        for name in names:
            line, since, stamp, asked = self._listed.get((directory, name), (None, now, None, now))
            since = since if line and line == lines.get(name) else now
            if asked <= since + _SAME_MINUTE:
                stamp, asked = self.stamp(posixpath.join(directory, name)), now
            listed[directory, name] = (lines.get(name), since, stamp, asked)
        self._listed = listed
        return {name: stamp for (_, name), (_, _, stamp, _) in listed.items() if stamp}

    def modified(self, path: str) -> float | None:
        with replies(), suppress(ftplib.error_perm, ValueError):
            reply = self._ftp.sendcmd(f"MDTM {self._full(path)}")
            return datetime.strptime(reply[4:18], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
        return None

    def rename(self, path: str, new: str) -> None:
        with replies():
            if not self._can_rename_from(path):
                raise FileNotFoundError(f"{path} is not there")
            try:
                self._ftp.voidcmd(f"RNTO {self._full(new)}")
            except ftplib.error_perm:
                self._require(path)
                if not self.exists(new):
                    raise
                self._ftp.delete(self._full(new))  # Windows does not rename onto a file.
                self._ftp.rename(self._full(path), self._full(new))

    def remove(self, path: str) -> None:
        with replies():
            try:
                self._ftp.delete(self._full(path))
            except ftplib.error_perm:
                if self.exists(path):
                    raise

    def has_directory(self, path: str) -> bool:
        with replies(), suppress(ftplib.error_perm):
            self._ftp.cwd(self._full(path))
            return True
        return False

    def make_directory(self, path: str) -> None:
        with replies():
            self._ftp.voidcmd(f"MKD {self._full(path)}")

    def set_permissions(self, path: str, permissions: int) -> None:
        with replies():
            self._ftp.voidcmd(f"SITE CHMOD {permissions:03o} {self._full(path)}")

    def _denies(self, command: str) -> bool:
        try:
            self._ftp.sendcmd(command)
        except ftplib.error_perm as reply:
            return is_denial(reply)
        except ftplib.error_temp:
            pass
        return False

    def lacks(self) -> set[Ability]:
        nowhere = self._full(posixpath.join(self.address.directory, _NOWHERE))
        probes: dict[Ability, str] = {"rename": f"RNFR {nowhere}", "offset": "REST 0", "append": f"APPE {nowhere}"}
        with replies():
            lacking = {ability for ability, command in probes.items() if self._denies(command)}
        return lacking if "offset" in lacking else lacking - {"append"}

    def is_alive(self) -> bool:
        with suppress(OSError), replies():
            self._denies("NOOP")
            return True
        return False

    @property
    def forms(self) -> list[Form]:
        return [_with_lf, _with_crlf] if self.system.transfer_mode == "ascii" else [bytes]

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._client.close()
        self._client = None
