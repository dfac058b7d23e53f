"""The `console` section of ismstream.yaml."""

import re
from typing import Self

from pydantic import Field, SecretStr, model_validator

from ismstream.config.listener import SHORTEST_TOKEN, Listen, Listener
from ismstream.config.values import Duration


class Console(Listener):
    listen: Listen = "127.0.0.1:6066"
    """The host and port to listen on. Beyond loopback, `token` is required."""
    token: SecretStr | None = None
    """The secret that allows everything. Without it, one is generated."""
    read_token: SecretStr | None = None
    """A secret that allows looking and nothing else."""
    stuck_after: Duration = Field(default=60.0, gt=0)
    """How long a service may make no progress before `/healthz` fails."""

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        tokens = [token.get_secret_value() for token in (self.token, self.read_token) if token is not None]
        if not all(re.fullmatch("[!-~]{1,500}", token) for token in tokens):
            raise ValueError("a token is made of printable ASCII characters, without a space")
        if len(set(tokens)) < len(tokens):
            raise ValueError("token and read_token are the same. Change one")
        if not self.is_loopback and (self.token is None or min(map(len, tokens)) < SHORTEST_TOKEN):
            raise ValueError(
                f"beyond loopback the console needs a token, and each at least {SHORTEST_TOKEN} characters"
            )
        return self
