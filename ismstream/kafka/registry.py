"""A Confluent-compatible schema registry."""

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.common._httpx_compat import httpx  # It has a choice of two packages.
from confluent_kafka.schema_registry.error import SchemaRegistryError

from ismstream.config.project import Registry
from ismstream.kafka.cluster import REQUEST_SECONDS
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured, Unavailable


class Schemas:
    def __init__(self, settings: Registry) -> None:
        options = {"url": settings.url.get_secret_value(), "timeout": REQUEST_SECONDS, "max.retries": 0}
        if settings.user:
            password = settings.password.get_secret_value() if settings.password else ""
            options["basic.auth.user.info"] = f"{settings.user}:{password}"
        self._client = SchemaRegistryClient(options)

    def register(self, subject: str, schema: str, type_: str) -> int:
        """The client remembers the ids, so a known schema costs no request."""
        try:
            return int(self._client.register_schema(subject, Schema(schema, type_)))
        except httpx.HTTPError as error:
            raise Unavailable(
                f"the schema registry does not answer: {type(error).__name__}", strictness(error)
            ) from None
        except SchemaRegistryError as error:
            cause = f"the schema registry refuses the subject {subject}: {error.error_message[:500]}"
            if error.http_status_code >= 500 or error.http_status_code in (408, 429):
                raise Unavailable(cause) from None
            remedy = "Check schema_registry in ismstream.yaml, and the subject's compatibility setting."
            raise Misconfigured(cause, remedy) from None
