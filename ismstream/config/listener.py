"""An HTTP server of ours in ismstream.yaml: its address and its certificate."""

import re
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from ismstream.config.stores import LocalFile
from ismstream.config.values import Section, Text

SHORTEST_TOKEN = 16


def _listen(text: str) -> str:
    found = re.fullmatch(r"(\[[0-9A-Fa-f:]+\]|[\w.-]+):(\d{1,5})", text)
    if not found or int(found[2]) > 65535:
        raise ValueError("write an address and a port, such as 127.0.0.1:7810")
    return text


Listen = Annotated[Text, AfterValidator(_listen)]


class Listener(Section):
    listen: Listen
    """The host and port to listen on."""
    cert_file: LocalFile | None = None
    """A PEM certificate, which turns TLS on."""
    key_file: LocalFile | None = None
    """The certificate's private key, if `cert_file` does not hold it."""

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
