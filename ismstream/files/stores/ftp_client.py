"""ftplib's client, with what servers expect of TLS and with its replies as OSErrors."""

import ftplib
import io
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from ismstream.config.stores import Address, StoreSystem
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured

_FULL = re.compile(r"^552|no space|disk full|quota|not enough space|read-only file system", re.IGNORECASE)
_DENIED = re.compile(r"^50[024]|permission|privileg|denied|not allowed|not permitted|forbidden", re.IGNORECASE)


def is_denial(reply: ftplib.error_perm) -> bool:
    """550 stands for a missing file too, so only the words tell."""
    return _DENIED.search(re.sub(r"\S*/\S*", "", str(reply))) is not None


@contextmanager
def replies() -> Iterator[None]:
    try:
        yield
    except ftplib.error_perm as error:
        raise (OSError if _FULL.search(str(error)) else PermissionError)(f"the server says: {error}") from error
    except ftplib.Error as error:
        raise OSError(f"the server says: {error}") from error
    except EOFError as error:
        raise ConnectionError("the server has hung up") from error


class Client(ftplib.FTP_TLS):
    def __init__(self, system: StoreSystem, address: Address) -> None:
        self._secure = address.scheme == "ftps"
        self._implicit = self._secure and system.implicit_tls
        context = _context(system) if self._secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        super().__init__(context=context, timeout=system.connect_timeout, encoding=system.name_encoding)
        try:
            self._enter(system, address)
        except BaseException:
            self.close()
            raise

    def _enter(self, system: StoreSystem, address: Address) -> None:
        try:
            self.connect(address.host, address.port or (990 if self._implicit else 21))
            self.login(address.user, address.password, secure=self._secure)
            if self._secure:
                self.prot_p()
        except ssl.SSLCertVerificationError as error:
            raise Misconfigured(
                f"the certificate of {address} is not accepted: {error.verify_message}",
                strictness(error)
                or "Set ca_file to the certificate that signed it, and use the host name that it gives.",
            ) from error
        except ftplib.error_perm as error:
            reply = str(error).replace(address.password, "***") if address.password else error
            raise Misconfigured(
                f"{address} refuses the login: {reply}", "Check the user, the password, and ftp:// against ftps://."
            ) from None
        assert self.sock is not None
        self.timeout = system.timeout
        self.sock.settimeout(system.timeout)
        self.set_pasv(system.passive)

    def getline(self) -> str:
        assert self.sock is not None
        if self._implicit and not isinstance(self.sock, ssl.SSLSocket):
            self.sock = self.context.wrap_socket(self.sock, server_hostname=self.host)
            self.file = self.sock.makefile("r", encoding=self.encoding)
        if isinstance(self.file, io.TextIOWrapper) and self.file.errors == "strict":
            self.file.reconfigure(errors="replace")  # A server's own words may be in any language.
        return super().getline()

    def ntransfercmd(self, cmd: str, rest: int | str | None = None) -> tuple[socket.socket, int | None]:
        connection, size = ftplib.FTP.ntransfercmd(self, cmd, rest)
        if isinstance(self.sock, ssl.SSLSocket):
            # Servers take the same TLS session as proof that the data comes from who logged in.
            connection = self.context.wrap_socket(connection, server_hostname=self.host, session=self.sock.session)
        return connection, size


def _context(system: StoreSystem) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=system.ca_file)
    except OSError as error:
        raise Misconfigured(f"ca_file {system.ca_file} cannot be read: {error}", "Name a PEM file.") from error
