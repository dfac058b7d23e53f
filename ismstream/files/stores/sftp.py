"""An SSH server: its files, and the connection on which a task runs a command."""

import posixpath
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey
from paramiko.sftp import CMD_CLOSE, CMD_EXTENDED, CMD_OPENDIR, CMD_READDIR

from ismstream.config.stores import Address, StoreSystem
from ismstream.files.stores.store import CHUNK, Stamp, Store
from ismstream.model.errors import Misconfigured

_WINDOW = 16 * CHUNK
_TRUST = "Compare it with what the server's owner gives you. Then add it to known_hosts, or set host_key."


@contextmanager
def ssh_errors() -> Iterator[None]:
    try:
        yield
    except (paramiko.SSHException, paramiko.SFTPError, EOFError) as error:
        raise ConnectionError(str(error) or "the server has hung up") from error


class _Unknown(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        raise Misconfigured(f"the host key of {hostname} is unknown: {key.get_name()} {key.fingerprint}", _TRUST)


def _load_known_hosts(client: paramiko.SSHClient, named: str | None) -> None:
    """paramiko stumbles over @cert-authority and @revoked. It cannot check a certificate, so those need the key."""
    file = Path(named or "~/.ssh/known_hosts").expanduser()
    lines = [line.split() for line in file.read_text("latin-1").splitlines()] if named or file.exists() else []
    revoked = {tuple(words[2:4]) for words in lines if words[:1] == ["@revoked"]}
    for words in lines:
        is_plain = words and not words[0].startswith(("#", "@")) and tuple(words[1:3]) not in revoked
        if is_plain and (entry := HostKeyEntry.from_line(" ".join(words))) and entry.key:
            for host in entry.hostnames or ():
                client.get_host_keys().add(host, entry.key.get_name(), entry.key)


def _is_lacking(error: OSError) -> bool:
    """Whether the server does not have an operation, or forbids it."""
    return isinstance(error, PermissionError) or "support" in str(error).lower()


def _trust(client: paramiko.SSHClient, system: StoreSystem, address: Address) -> None:
    client.set_missing_host_key_policy(_Unknown())
    host = address.host if address.port in (None, 22) else f"[{address.host}]:{address.port}"
    try:
        if system.known_hosts or not system.host_key:
            _load_known_hosts(client, system.known_hosts)
        if system.host_key:
            entry = HostKeyEntry.from_line(f"{host} {system.host_key.strip()}")
            if entry is None or entry.key is None:
                raise ValueError
            client.get_host_keys().add(host, entry.key.get_name(), entry.key)
    except OSError as error:
        raise Misconfigured(f"{system.known_hosts} cannot be read: {error.strerror}", "Correct known_hosts.") from error
    except (InvalidHostKey, paramiko.SSHException, ValueError) as error:
        raise Misconfigured(
            "host_key or a line of known_hosts is not a public key", "Write host_key like `ssh-ed25519 AAAAC3...`."
        ) from error


class SftpStore(Store):
    def __init__(self, system: StoreSystem, address: Address) -> None:
        super().__init__(system, address)
        self.ssh = paramiko.SSHClient()
        _trust(self.ssh, system, address)
        if system.key_file and not Path(system.key_file).is_file():
            raise Misconfigured(f"there is no file {system.key_file}", "Correct key_file.")
        try:
            with ssh_errors():
                self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        system, address, seconds = self.system, self.address, self.system.connect_timeout
        own_keys = not (system.key_file or address.password)
        try:
            self.ssh.connect(
                hostname=address.host,
                port=address.port or 22,
                username=address.user or None,
                password=address.password or None,
                key_filename=system.key_file,
                allow_agent=own_keys,
                look_for_keys=own_keys,
                timeout=seconds,
                banner_timeout=seconds,
                auth_timeout=seconds,
                channel_timeout=seconds,
            )
        except paramiko.BadHostKeyException as error:
            found = f"{error.key.get_name()} {error.key.fingerprint}"
            raise Misconfigured(f"the host key of {address} is not the known one, but {found}", _TRUST) from error
        except paramiko.SSHException as error:
            # The error is that of the last method tried, so only the connection's state tells a refusal.
            transport = self.ssh.get_transport()
            if not (transport and transport.is_active() and transport.initial_kex_done) or "timeout" in str(error):
                raise
            raise Misconfigured(f"{address} refuses the login", "Check the user, the password and key_file.") from error

    @cached_property
    def _sftp(self) -> paramiko.SFTPClient:
        sftp = self.ssh.open_sftp()
        channel = sftp.get_channel()
        assert channel is not None
        channel.settimeout(self.system.timeout)
        return sftp

    def size(self, path: str) -> int | None:
        with ssh_errors(), suppress(FileNotFoundError):
            return self._sftp.stat(path).st_size or 0
        return None

    def read(self, path: str) -> Generator[bytes]:
        return self.read_from(path, 0)

    def read_from(self, path: str, offset: int) -> Generator[bytes]:
        with ssh_errors(), self._sftp.open(path, "rb") as file:
            # Several requests at a time, or every 32 kB would wait for a round trip.
            size = file.stat().st_size or 0
            for start in range(offset, size, _WINDOW):
                yield from file.readv(
                    [(at, min(CHUNK, size - at)) for at in range(start, size, CHUNK)[: _WINDOW // CHUNK]]
                )

    def _fill(self, file: paramiko.SFTPFile, chunks: Iterable[bytes]) -> None:
        for chunk in filter(None, chunks):
            file.set_pipelined(True)
            file.write(chunk[:-1])
            file.set_pipelined(False)  # Only a write that waits reads the earlier writes' errors.
            file.write(chunk[-1:])
        try:
            self._sftp._request(CMD_EXTENDED, "fsync@openssh.com", file.handle)  # type: ignore[attr-defined]
        except OSError as error:
            if not _is_lacking(error):
                raise

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with ssh_errors(), self._sftp.open(path, "wb", 0) as file:
            self._fill(file, chunks)

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        self.write_from(path, offset, [data])

    def write_from(self, path: str, offset: int, chunks: Iterable[bytes]) -> None:
        try:
            with ssh_errors(), self._sftp.open(path, "r+b", 0) as file:
                file.seek(offset)
                self._fill(file, chunks)
        except OSError as error:
            if "support" not in str(error).lower():
                raise
            raise PermissionError("the server cannot write into a file, as an object store cannot") from error

    def _entries(self, directory: str) -> dict[str, paramiko.SFTPAttributes]:
        """paramiko's own listing ends at a name that is not UTF-8."""
        request, entries = self._sftp._request, {}  # type: ignore[attr-defined]
        with ssh_errors():
            handle = request(CMD_OPENDIR, directory or ".")[1].get_binary()
            with suppress(EOFError):
                while True:
                    page = request(CMD_READDIR, handle)[1]
                    for _ in range(page.get_int()):
                        name, _ = page.get_binary(), page.get_binary()
                        about = paramiko.SFTPAttributes._from_msg(page)  # type: ignore[attr-defined]
                        if not stat.S_ISDIR(about.st_mode or 0):
                            entries[name.decode(errors="surrogateescape")] = about
            request(CMD_CLOSE, handle)
        return entries

    def names(self, directory: str) -> list[str]:
        return list(self._entries(directory))

    def listing(self, directory: str, wanted: Callable[[str], bool]) -> dict[str, Stamp]:
        """A link is listed with its own size, and not with its file's."""
        stamps = {
            name: self.stamp(posixpath.join(directory, name))
            if stat.S_ISLNK(about.st_mode or 0)
            else (about.st_size or 0, about.st_mtime)
            for name, about in self._entries(directory).items()
            if wanted(name)
        }
        return {name: stamp for name, stamp in stamps.items() if stamp}

    def modified(self, path: str) -> float | None:
        with ssh_errors():
            return self._sftp.stat(path).st_mtime

    def rename(self, path: str, new: str) -> None:
        with ssh_errors():
            try:
                self._sftp.posix_rename(path, new)
            except OSError as error:
                if not _is_lacking(error):
                    raise
                self._rename_plainly(path, new)

    def _rename_plainly(self, path: str, new: str) -> None:
        try:
            self._sftp.rename(path, new)
        except OSError as error:
            if _is_lacking(error) or not (self.exists(path) and self.exists(new)):
                raise
            self.remove(new)  # The protocol's own rename does not replace a file.
            self._sftp.rename(path, new)

    def remove(self, path: str) -> None:
        with ssh_errors(), suppress(FileNotFoundError):
            self._sftp.remove(path)

    def has_directory(self, path: str) -> bool:
        return self.exists(path or ".")

    def make_directory(self, path: str) -> None:
        with ssh_errors():
            self._sftp.mkdir(path)

    def set_permissions(self, path: str, permissions: int) -> None:
        with ssh_errors():
            self._sftp.chmod(path, permissions)

    def is_alive(self) -> bool:
        with suppress(OSError):
            self.size(".")
            return True
        return False

    def close(self) -> None:
        self.ssh.close()
