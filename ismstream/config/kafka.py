"""Which librdkafka properties a project may set."""

import logging
import re
from collections.abc import Iterator, Mapping

from confluent_kafka import KafkaException, Producer

# The guarantees or the size limits rest on these.
_OURS = {
    "acks", "request.required.acks", "enable.idempotence", "transactional.id", "group.id", "group.protocol",
    "group.instance.id", "enable.auto.commit", "enable.auto.offset.store", "auto.offset.reset",
    "partition.assignment.strategy", "message.max.bytes", "allow.auto.create.topics",
    "enable.partition.eof",
}  # fmt: skip
# Faust has a client of its own, and must not connect with less security than was asked for.
_SECURITY_FAUST_HONOURS = {
    "security.protocol", "sasl.mechanism", "sasl.mechanisms", "sasl.username", "sasl.password",
    "ssl.ca.location", "ssl.ca.pem", "ssl.certificate.location", "ssl.key.location", "ssl.key.password",
    "ssl.endpoint.identification.algorithm", "enable.ssl.certificate.verification",
}  # fmt: skip
OAUTH = "sasl.oauthbearer."
_OF_PROVIDER = tuple(OAUTH + name for name in ("token.endpoint.url", "client.id", "client.secret"))
_SECURITY_FAUST_HONOURS |= {*_OF_PROVIDER, *(OAUTH + name for name in ("method", "scope", "extensions"))}
_OF_PASSWORD = ("sasl.username", "sasl.password")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")


def sasl_mechanism(properties: Mapping[str, str]) -> str:
    return properties.get("sasl.mechanism", properties.get("sasl.mechanisms", "GSSAPI"))


def uses_msk(properties: Mapping[str, str]) -> bool:
    return sasl_mechanism(properties) == "AWS_MSK_IAM"


def uses_tokens(properties: Mapping[str, str]) -> bool:
    return uses_msk(properties) or sasl_mechanism(properties) == "OAUTHBEARER"


def msk_region(properties: Mapping[str, str]) -> str | None:
    found = re.search(r"\.([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\.com", properties["bootstrap.servers"])
    return found[1] if found else None


def check_properties(properties: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each property that cannot be used, with the reason."""
    for key in properties:
        if key in _OURS:
            yield key, "ismstream sets this property itself. Remove it"
        elif key.startswith(("ssl.", "sasl.", "enable.sasl.")) and key not in _SECURITY_FAUST_HONOURS:
            usable = ", ".join(sorted(_SECURITY_FAUST_HONOURS))
            yield key, f"the processor's Kafka client cannot honour this property. It takes {usable}"
        elif not key.startswith(("ssl.", "sasl.", "https.", "bootstrap.", "metadata.broker.")) and (
            refusal := _refusal(key, properties[key])
        ):
            yield key, refusal
    if properties.get("security.protocol", "").lower().startswith("sasl"):
        if sasl_mechanism(properties) not in _MECHANISMS:
            yield "sasl.mechanism", f"use one of {', '.join(_MECHANISMS)}"
        if properties.get(OAUTH + "method", "oidc").lower() != "oidc":
            yield OAUTH + "method", "use oidc. For Amazon MSK, write sasl.mechanism: AWS_MSK_IAM"
        needed = () if uses_msk(properties) else _OF_PROVIDER if uses_tokens(properties) else _OF_PASSWORD
        for key in sorted({*needed} - set(properties)):
            yield key, "SASL needs this property. Add it"
    elif uses_tokens(properties):
        yield "sasl.mechanism", "this needs security.protocol: SASL_SSL. Add it"


def _refusal(key: str, value: str) -> str | None:
    """Ask librdkafka itself. Without a broker's address the client connects to nothing."""
    if key == "security.protocol":
        protocols = ("plaintext", "ssl", "sasl_plaintext", "sasl_ssl")
        return None if value.lower() in protocols else f"use one of {', '.join(protocols)}"
    try:
        Producer({key: value, "logger": logging.Logger("silent", logging.CRITICAL)})
    except KafkaException as error:
        return f"librdkafka refuses it: {error.args[0].str()}"
    except (TypeError, ValueError):
        return "this property takes a Python object and cannot be set in a file"
    return None
