"""Fetches the tokens for SASL OAUTHBEARER, for both Kafka clients: from an OIDC provider, or for Amazon MSK's IAM."""

import os
import ssl
import threading
import time
from collections.abc import Mapping
from functools import cache

from ismstream.config.kafka import OAUTH, msk_region, uses_msk
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.extras import from_extra

_REQUEST_SECONDS = 10
_USED_SHARE = 0.5  # of a token's life, after which a new one is fetched


class Tokens:
    """Any thread may ask for one."""

    def __init__(self, properties: Mapping[str, str]) -> None:
        self._properties = properties
        self._lock = threading.Lock()
        self._token, self._due = ("", 0.0), 0.0
        pairs = (pair.partition("=") for pair in properties.get(OAUTH + "extensions", "").split(",") if pair.strip())
        self.extensions = {name.strip(): value.strip() for name, _, value in pairs}

    def get(self) -> tuple[str, float]:
        """A token, and when it expires."""
        with self._lock:
            if (now := time.time()) >= self._due:
                self._token = self._of_msk() if uses_msk(self._properties) else self._of_provider()
                self._due = now + (self._token[1] - now) * _USED_SHARE
            return self._token

    def _of_provider(self) -> tuple[str, float]:
        import httpx

        own = {key.removeprefix(OAUTH): value for key, value in self._properties.items() if key.startswith(OAUTH)}
        form = {"grant_type": "client_credentials", **({"scope": own["scope"]} if "scope" in own else {})}
        try:
            answer = httpx.post(
                own["token.endpoint.url"],
                data=form,
                auth=(own["client.id"], own["client.secret"]),
                timeout=_REQUEST_SECONDS,
                verify=ssl.create_default_context(cafile=self._properties.get("https.ca.location")),
            )
        except (httpx.HTTPError, OSError) as error:
            raise Unavailable(
                f"Kafka's token endpoint does not answer: {type(error).__name__}", strictness(error)
            ) from None
        if answer.status_code >= 500 or answer.status_code in (408, 429):
            raise Unavailable(f"Kafka's token endpoint answers with the status {answer.status_code}")
        try:
            content = answer.json()
            return str(content["access_token"]), time.time() + float(content.get("expires_in", 300))
        except (ValueError, KeyError, TypeError):
            cause = f"Kafka's token endpoint gives no token, and the status {answer.status_code}"
            raise Misconfigured(cause, f"Check the {OAUTH[:-1]} properties in ismstream.yaml.") from None

    def _of_msk(self) -> tuple[str, float]:
        signer = from_extra("aws_msk_iam_sasl_signer.MSKAuthTokenProvider", "msk")
        if not (
            region := msk_region(self._properties)
            or os.environ.get("AWS_REGION")
            or os.environ.get("AWS_DEFAULT_REGION")
        ):
            raise Misconfigured("the region of the MSK cluster is not known", "Set the variable AWS_REGION.")
        try:
            token, expires = signer.generate_auth_token(region)
        except Exception as error:  # botocore has many kinds.
            cause = f"no token for MSK can be signed: {type(error).__name__}"
            raise Unavailable(cause, "Give the process AWS credentials.") from None
        return str(token), expires / 1000


@cache
def _shared(_process: int, properties: tuple[tuple[str, str], ...]) -> Tokens:
    return Tokens(dict(properties))


def tokens_for(properties: Mapping[str, str]) -> Tokens:
    """All clients of a process share them. A forked one has its own, since the lock may have been held."""
    return _shared(os.getpid(), tuple(properties.items()))
