"""Reads all connectors, with their states and offsets, from Kafka Connect's REST API. It changes nothing there."""

import ssl
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from ismstream.model.certificates import strictness
from ismstream.model.errors import Unavailable, WrongCall
from ismstream.operations.connect.connectors import Connector, connector_of, entries_in


def ask_connect(url: str) -> list[Connector]:
    """A user and a password in the URL are for basic authentication, and no message repeats them."""
    try:
        place = urlsplit(url).netloc.rpartition("@")[2]
        client = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/connectors"), timeout=30, verify=ssl.create_default_context()
        )
    except (ValueError, httpx.InvalidURL):
        raise WrongCall("Connect's address is no URL", "Write it like http://connect:8083.") from None

    def get(path: str, *absent: int) -> Any:
        try:
            answer = client.get(path)
            return None if answer.status_code in absent else answer.raise_for_status().json()
        except httpx.HTTPStatusError as error:
            remedy = "Check the address, and give a login as in https://USER:PASSWORD@HOST:8083."
            raise WrongCall(f"{place} answers {path} with the status {error.response.status_code}", remedy) from None
        except httpx.HTTPError as error:
            raise Unavailable(f"{place} does not answer: {type(error).__name__}", strictness(error)) from None
        except ValueError:
            raise WrongCall(f"{place} does not answer with JSON, so it is not Kafka Connect") from None

    with client:
        if not isinstance(names := get("/connectors"), list):
            raise WrongCall(f"{place} does not list connectors, so it is not Kafka Connect")
        found = []
        for name in sorted(map(str, names)):
            path = f"/connectors/{quote(name, '')}"
            connector = connector_of({"name": name, "config": get(f"{path}/config")}, f"{name} at {place}")
            # Its state is asked first: the offsets of one that had stopped by then are final.
            connector.is_running = _is_running(get(f"{path}/status"))
            connector.offsets = entries_in(get(f"{path}/offsets", 404, 405) or [], f"{name} at {place}")
            connector.is_listed = True
            found.append(connector)
    return found


def _is_running(status: Any) -> bool:
    return any(task.get("state") in ("RUNNING", "RESTARTING") for task in status.get("tasks", ()))
