"""The two ends of a file-transfer agent in ismstream.yaml: `agents` on the server, and `agent` near the files."""

import re
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from ismstream.config.listener import SHORTEST_TOKEN, Listen, Listener
from ismstream.config.stores import LocalFile
from ismstream.config.values import Duration, Section, Text


def _token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},500}}", token.get_secret_value()):
        raise ValueError(f"a token has at least {SHORTEST_TOKEN} printable ASCII characters and no space")
    return token


def _url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@/?#]+/?", url):
        raise ValueError("write a URL like https://host:7810, and give the token beside it")
    return url.rstrip("/")


Token = Annotated[SecretStr, AfterValidator(_token)]


class Agent(Listener):
    listen: Listen = "127.0.0.1:7810"
    """The host and port to listen on."""
    token: Token
    """The secret that a server must send, of at least 16 characters."""


class AgentLink(Section):
    url: Annotated[Text, AfterValidator(_url)]
    """The address at which the agent listens."""
    token: Token
    """The secret that the agent expects, of at least 16 characters."""
    ca_file: LocalFile | None = None
    """A PEM file with the authority that signed the agent's certificate."""
    connect_timeout: Duration = 30.0
    """How long to wait for a connection."""
