"""A system that holds files: a folder, an FTP or SSH server, or a store of the user's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from ismstream.config.kinds import STORES
from ismstream.config.values import AnyCase, Duration, Encoding, HandlerName, Listed, Section, Text

_FTP = ("passive", "transfer_mode", "list_date_format", "name_encoding", "password")
_SSH = ("known_hosts", "host_key", "key_file", "password")
_SETTINGS = {"file": (), "ftp": _FTP, "ftps": (*_FTP, "ca_file", "implicit_tls"), "sftp": _SSH, "ssh": _SSH}
_PARTICULAR = {"options", *(name for names in _SETTINGS.values() for name in names)}


@dataclass(frozen=True)
class Address:
    """One server of a system."""

    scheme: str
    host: str
    port: int | None
    user: str
    password: str = field(repr=False)
    directory: str

    @property
    def key(self) -> str:
        """Tells it from the system's other servers."""
        return f"{self}/{self.directory.lstrip('/')}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{f':{self.port}' if self.port else ''}"


def scheme_of(url: str) -> str:
    return url.strip().partition(":")[0].lower()


def _address(url: str, password: str | None) -> Address:
    """No error repeats the URL, because it may hold a password."""
    if scheme_of(url) == "file":
        return Address("file", "", None, "", "", url.removeprefix("file://"))
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        raise ValueError("this is not a URL. Write it like sftp://user@host:22/directory") from None
    if parts.query or parts.fragment or "@" in parts.path or (parts.scheme in _SETTINGS and not parts.hostname):
        raise ValueError("write the URL like sftp://user@host:22/directory, and give the password as `password`")
    user, secret = unquote(parts.username or ""), unquote(parts.password or "") if password is None else password
    if re.search("[\r\n\0]", user + secret + unquote(parts.path)):
        raise ValueError("the user, the password or the directory holds a line break. Remove it")
    return Address(parts.scheme, parts.hostname or "", port, user, secret, unquote(parts.path))


def _normal_form(url: SecretStr, info: ValidationInfo) -> SecretStr:
    text = url.get_secret_value().strip()
    if scheme_of(text) == "file":
        path = re.sub("^//(localhost(?=/))?", "", text.partition(":")[2])
        text = f"file://{_in_project(unquote(path), info)}"
    _address(text, None)
    return SecretStr(text)


def _in_project(path: str, info: ValidationInfo) -> str:
    return str(((info.context["folder"] if info.context else Path.cwd()) / Path(path).expanduser()).resolve())


def _permissions(value: object) -> int:
    if not re.fullmatch("(0o?)?[0-7]{3}", str(value)):
        raise ValueError("write three octal digits, such as 640")
    return int(str(value), 8)


Url = Annotated[SecretStr, AfterValidator(_normal_form)]
LocalFile = Annotated[Text, AfterValidator(_in_project)]
Permissions = Annotated[int, BeforeValidator(_permissions)]
TransferMode = Annotated[Literal["binary", "ascii"], AnyCase]


class StoreSystem(Section):
    url: Url
    """The directory, with the scheme `file`, `ftp`, `ftps`, `sftp`, `ssh`, `s3`, `gs` or `az`."""
    password: SecretStr | None = None
    """Replaces the password in the URL, and serves the fallbacks that have none."""
    fallback: Annotated[list[Url], Listed] = Field(default_factory=list)
    """Further URLs, tried in order when the first server does not answer."""
    attempts: int = Field(default=5, ge=1, le=100)
    """How often to try to connect to each server."""
    attempt_pause: Duration = 1.0
    """The pause between two attempts to connect."""
    connect_timeout: Duration = Field(default=30.0, gt=0)
    """How long to wait for a connection."""
    timeout: Duration = Field(default=60.0, gt=0)
    """How long a connected server may stay silent."""
    check_size: bool = True
    """Compares a file's size on the server with what was sent."""
    absolute_paths: bool = False
    """Lets a name that begins with `/` leave the system's directory."""
    permissions: Permissions | None = None
    """The mode of new files, such as `640`."""
    rename: bool = True
    """`false` writes straight to the final name, for a server that cannot rename."""
    temp_directory: Text | None = None
    """Where files are staged, if not beside their final name. It must be on the same disk."""
    passive: bool = True
    """FTP: `false` uses active mode."""
    transfer_mode: TransferMode = "binary"
    """FTP: whether the server may convert line ends."""
    list_date_format: Text = "MM DD HH:mm"
    """FTP: the form of the date in a Unix `LIST`, for a server without `SIZE`."""
    name_encoding: Encoding = "utf-8"
    """FTP: the encoding of file names."""
    ca_file: LocalFile | None = None
    """FTPS: a PEM file to trust instead of the host's authorities."""
    implicit_tls: bool = False
    """FTPS: speaks TLS from the first byte, on port 990."""
    known_hosts: LocalFile | None = None
    """SFTP: the file of trusted host keys, if not `~/.ssh/known_hosts`."""
    host_key: Text | None = None
    """SFTP: the one trusted host key, such as `ssh-ed25519 AAAA...`."""
    key_file: LocalFile | None = None
    """SFTP: the private key to log in with. `password` is then its passphrase."""
    handler: HandlerName | None = None
    """A `Store` class of your own, as `module:Class`."""
    options: dict[Text, SecretStr] = Field(default_factory=dict)
    """Settings for an object store, or for a store of your own."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"url": value}

    @classmethod
    def suits(cls, value: Any) -> bool:
        given = value if isinstance(value, Mapping) else {"url": value}
        scheme = scheme_of(str(given.get("url")))
        return "handler" in given or STORES.path(scheme) is not None

    @field_validator("name_encoding")
    @classmethod
    def _can_spell_commands(cls, encoding: str) -> str:
        if "USER".encode(encoding) != b"USER":
            raise ValueError(f"FTP's commands cannot be sent in {encoding}")
        return encoding

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        schemes = {address.scheme for address in self.addresses}
        if self.handler or schemes - set(_SETTINGS):
            return self
        used = {name for scheme in schemes for name in _SETTINGS[scheme]}
        if idle := self.given(*sorted(_PARTICULAR - used)):
            raise ValueError(f"{idle[0]} has no effect with {self.addresses[0].scheme}://. Remove it")
        return self

    @property
    def addresses(self) -> list[Address]:
        """The first server, then the fallbacks. `password` is for those whose URL has none, and for the first."""
        password = self.password.get_secret_value() if self.password else None
        first = _address(self.url.get_secret_value(), password)
        urls = [url.get_secret_value() for url in self.fallback]
        return [first, *(_address(url, None if _address(url, None).password else password) for url in urls)]
