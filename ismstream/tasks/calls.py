"""Service calls: an HTTP request or a Kafka message."""

import html
import json
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from confluent_kafka import KafkaError, KafkaException, Producer

from ismstream.config.task import PostTask
from ismstream.kafka.cluster import translate
from ismstream.model.certificates import strictness
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.handlers import load_handler
from ismstream.model.parameters import Parameters, fill

_JSON, _XML, _TEXT = "application/json", "application/xml", "text/plain; charset=utf-8"
_ESCAPES: dict[str, Callable[[str], str]] = {
    _JSON: lambda value: json.dumps(value, ensure_ascii=False)[1:-1],
    _XML: html.escape,
    _TEXT: str,
}
_IN_HEADER = "".join(map(chr, range(0x21, 0x7F))).replace("%", "")


class Message(NamedTuple):
    body: bytes
    media_type: str


def _filled(value: Any, parameters: Parameters) -> Any:
    if isinstance(value, dict):
        return {key: _filled(inner, parameters) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filled(inner, parameters) for inner in value]
    if not isinstance(value, str):
        return value
    name = value[1:-1].upper()  # A parameter that stands alone keeps its type.
    return parameters[name] if value[:1] == value[-1:] == "#" and name in parameters else fill(value, parameters)


def _media_type(text: str) -> str:
    return {"{": _JSON, "[": _JSON, "<": _XML}.get(text.lstrip()[:1], _TEXT)


def message_of(task: PostTask, parameters: Parameters, folder: Path) -> Message:
    message: object
    if isinstance(task.message, str):
        message = fill(task.message, parameters, _ESCAPES[_media_type(task.message)])
    else:
        message = dict(parameters) if task.message is None else _filled(task.message, parameters)
    if task.message_handler:
        message = load_handler(task.message_handler, folder)(message, dict(parameters))
    if isinstance(message, bytes):
        return Message(message, "application/octet-stream")
    if isinstance(message, str):
        return Message(message.encode(), _media_type(message))
    if not isinstance(message, dict | list):
        raise Misconfigured(
            f"the handler {task.message_handler} returned {message!r}", "It must return bytes, text, a dict or a list."
        )
    return Message(json.dumps(message, ensure_ascii=False, default=str).encode(), _JSON)


def call_http(task: PostTask, parameters: Parameters, message: Message) -> None:
    """No error shows more of the URL than its host, or any of the answer: both may hold a secret."""
    import httpx  # Slow to load.

    assert task.url is not None
    has_body = task.method != "get"
    headers = httpx.Headers({"Idempotency-Key": str(parameters["IDEMPOTENCY_KEY"])})
    headers.update({"Content-Type": message.media_type} if has_body else {})
    for name, value in task.headers.items():
        headers[name] = fill(value.get_secret_value(), parameters, lambda text: quote(text, _IN_HEADER + " ")).strip()

    def in_url(text: str) -> str:
        return quote(text, "") if text.strip(".") else text.replace(".", "%2E")

    try:
        url = httpx.URL(fill(task.url.get_secret_value(), parameters, in_url))
    except httpx.InvalidURL:
        raise Misconfigured("its url is not valid", "Correct it.") from None
    try:
        body = message.body if has_body else None
        with httpx.stream(task.method.upper(), url, headers=headers, content=body, timeout=task.timeout) as answer:
            status = answer.status_code
    except httpx.TransportError as error:
        raise Unavailable(f"{url.host} does not answer: {error or type(error).__name__}", strictness(error)) from None
    if status >= 500 or status in (408, 425, 429):
        raise Unavailable(f"{url.host} answers with status {status}")
    if not 200 <= status < 300:
        raise Misconfigured(f"{url.host} answers with status {status}", "Correct the task or the service it calls.")


def call_kafka(topic: str, parameters: Parameters, message: Message, producer: Producer) -> None:
    """The service's name is the key, which keeps its messages in order."""
    report: Future[KafkaError | None] = Future()
    try:
        producer.produce(
            topic,
            message.body,
            key=str(parameters["SERVICE_ID"]),
            headers=[("idempotency-key", str(parameters["IDEMPOTENCY_KEY"])), ("content-type", message.media_type)],
            on_delivery=lambda error, _: report.set_result(error),
        )
        producer.flush()
    except KafkaException as error:
        raise translate(error, topic) from error
    if refusal := report.result():
        raise translate(refusal, topic)
