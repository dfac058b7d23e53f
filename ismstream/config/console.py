"""The `console` section of ismstream.yaml."""

import re
from ipaddress import ip_network
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from ismstream.config.listener import SHORTEST_TOKEN, Listen, Listener
from ismstream.config.values import Duration, Listed, Section, Text


class NamedToken(Section):
    token: SecretStr
    """The secret. In place of this section, it can stand alone."""
    read_only: bool = False
    """Whether it allows looking and nothing else."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"token": value} if isinstance(value, str) else value


def _network(text: str) -> str:
    try:
        return str(ip_network(text, strict=False))
    except ValueError:
        raise ValueError(f"'{text[:60]}' is no address or network, such as 10.0.0.0/8") from None


class Console(Listener):
    listen: Listen = "127.0.0.1:6066"
    """The host and port to listen on. Beyond loopback, a token is required."""
    token: SecretStr | None = None
    """The secret that allows everything. Without it or `tokens`, one is generated."""
    read_token: SecretStr | None = None
    """A secret that allows looking and nothing else."""
    tokens: dict[Text, NamedToken] = Field(default_factory=dict)
    """Further secrets, each under the name that the audit trail shows for it."""
    user_header: Text | None = None
    """The header in which a trusted proxy names its user, such as `X-Forwarded-User`. A token is still needed."""
    trusted_proxies: Annotated[tuple[Annotated[Text, AfterValidator(_network)], ...], Listed] = (
        "127.0.0.0/8",
        "::1/128",
    )
    """The addresses or networks whose `user_header` is believed."""
    stuck_after: Duration = Field(default=60.0, gt=0)
    """How long a service may make no progress before `/healthz` fails."""

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        secrets = (self.token, self.read_token, *(one.token for one in self.tokens.values()))
        tokens = [token.get_secret_value() for token in secrets if token is not None]
        if not all(re.fullmatch("[!-~]{1,500}", token) for token in tokens):
            raise ValueError("a token is made of printable ASCII characters, without a space")
        if len(set(tokens)) < len(tokens):
            raise ValueError(f"{'two tokens' if self.tokens else 'token and read_token'} are the same. Change one")
        if not self.is_loopback and (not (self.token or self.tokens) or min(map(len, tokens)) < SHORTEST_TOKEN):
            raise ValueError(
                f"beyond loopback the console needs a token, and each at least {SHORTEST_TOKEN} characters"
            )
        if self.given("trusted_proxies") and not self.user_header:
            raise ValueError("trusted_proxies has no effect without user_header")
        return self
