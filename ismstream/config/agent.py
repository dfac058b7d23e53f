"""The two ends of a file-transfer agent in ismstream.yaml: `agents` on the server, and `agent` near the files."""

import re
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from ismstream.config.stores import LocalFile
from ismstream.config.values import Duration, Section, Text

SHORTEST_TOKEN = 16


def _token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},500}}", token.get_secret_value()):
        raise ValueError(f"a token has at least {SHORTEST_TOKEN} printable ASCII characters and no space")
    return token


def _url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@/?#]+/?", url):
        raise ValueError("write a URL like https://host:7810, and give the token beside it")
    return url.rstrip("/")


def _listen(text: str) -> str:
    found = re.fullmatch(r"(\[[0-9A-Fa-f:]+\]|[\w.-]+):(\d{1,5})", text)
    if not found or int(found[2]) > 65535:
        raise ValueError("write an address and a port, such as 127.0.0.1:7810")
    return text


Listen = Annotated[Text, AfterValidator(_listen)]
Token = Annotated[SecretStr, AfterValidator(_token)]


class Listener(Section):
    listen: Listen
    cert_file: LocalFile | None = None
    key_file: LocalFile | None = None

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self

    @property
    def host(self) -> str:
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Agent(Listener):
    listen: Listen = "127.0.0.1:7810"
    token: Token


class AgentLink(Section):
    url: Annotated[Text, AfterValidator(_url)]
    token: Token
    ca_file: LocalFile | None = None
    connect_timeout: Duration = 30.0
