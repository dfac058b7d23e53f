"""A system that holds files: a folder, an FTP or SSH server, or a store of the user's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from ismstream.config.values import AnyCase, Duration, Encoding, HandlerName, Listed, Section, Text

ENTRY_POINTS = "ismstream.stores"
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
    password: SecretStr | None = None
    fallback: Annotated[list[Url], Listed] = Field(default_factory=list)
    attempts: int = Field(default=5, ge=1, le=100)
    attempt_pause: Duration = 1.0
    connect_timeout: Duration = Field(default=30.0, gt=0)
    timeout: Duration = Field(default=60.0, gt=0)
    check_size: bool = True
    absolute_paths: bool = False
    permissions: Permissions | None = None
    rename: bool = True
    temp_directory: Text | None = None
    passive: bool = True
    transfer_mode: TransferMode = "binary"
    list_date_format: Text = "MM DD HH:mm"
    name_encoding: Encoding = "utf-8"
    ca_file: LocalFile | None = None
    implicit_tls: bool = False
    known_hosts: LocalFile | None = None
    host_key: Text | None = None
    key_file: LocalFile | None = None
    handler: HandlerName | None = None
    options: dict[Text, SecretStr] = Field(default_factory=dict)

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"url": value}

    @classmethod
    def suits(cls, value: Any) -> bool:
        given = value if isinstance(value, Mapping) else {"url": value}
        scheme = scheme_of(str(given.get("url")))
        return "handler" in given or scheme in _SETTINGS or scheme in entry_points(group=ENTRY_POINTS).names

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
