"""A Confluent-compatible schema registry."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.common._httpx_compat import httpx  # It has a choice of two packages.
from confluent_kafka.schema_registry.error import SchemaRegistryError

from ismstream.config.project import Registry
from ismstream.kafka.cluster import REQUEST_SECONDS
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured, Unavailable

_NO_SUCH_SCHEMA = 40403


class Schemas:
    def __init__(self, settings: Registry) -> None:
        options = {"url": settings.url.get_secret_value(), "timeout": REQUEST_SECONDS, "max.retries": 0}
        if settings.user:
            password = settings.password.get_secret_value() if settings.password else ""
            options["basic.auth.user.info"] = f"{settings.user}:{password}"
        self._client = SchemaRegistryClient(options)

    def register(self, subject: str, schema: str, type_: str) -> int:
        """The client remembers the ids, so a known schema costs no request."""
        with self._errors(f"the subject {subject}"):
            return int(self._client.register_schema(subject, Schema(schema, type_)))

    def find(self, number: int) -> tuple[str, list[str]] | None:
        """A schema's type, and its text after those of the schemas that it refers to. None if there is none."""
        with self._errors(f"the schema {number}"):
            try:
                schema = self._client.get_schema(number)
            except SchemaRegistryError as error:
                if error.http_status_code == 404 and error.error_code == _NO_SUCH_SCHEMA:
                    return None
                raise
            return schema.schema_type or "AVRO", list(dict.fromkeys(self._with_references(schema)))

    def _with_references(self, schema: Schema) -> Iterator[str]:
        for reference in schema.references or ():
            yield from self._with_references(
                self._client.get_version(str(reference.subject), reference.version or 1).schema
            )
        yield str(schema.schema_str)

    @contextmanager
    def _errors(self, about: str) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise Unavailable(
                f"the schema registry does not answer: {type(error).__name__}", strictness(error)
            ) from None
        except SchemaRegistryError as error:
            cause = f"the schema registry refuses {about}: {error.error_message[:500]}"
            if error.http_status_code >= 500 or error.http_status_code in (408, 429):
                raise Unavailable(cause) from None
            remedy = "Check schema_registry in ismstream.yaml, and the subject's compatibility setting."
            raise Misconfigured(cause, remedy) from None
