"""Batch jobs from a host that has only the console's address and a token."""

import os
import ssl
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from ismstream.jobs.requests import JobStatus, new_id
from ismstream.model.certificates import strictness
from ismstream.model.errors import IsmError, Unavailable, WrongCall
from ismstream.state.jobs import Request
from ismstream.supervisor.supervisor import stop_signals

_PATIENCE = 300  # for a console that restarts while a job runs
_status = TypeAdapter(JobStatus).validate_python


class RemoteJobRequests:
    def __init__(self, url: str, ca_file: Path | None) -> None:
        token = os.environ.get("ISMSTREAM_TOKEN", "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise WrongCall("--console needs the console's token", "Put it into the variable ISMSTREAM_TOKEN.")
        try:
            if not url.startswith(("http://", "https://")) or "@" in url:
                raise httpx.InvalidURL(url)
            trust, headers = ssl.create_default_context(cafile=ca_file), {"Authorization": f"Bearer {token}"}
            self._http = httpx.Client(base_url=url, headers=headers, verify=trust, timeout=30, trust_env=False)
        except httpx.InvalidURL:
            raise WrongCall("--console: write a URL like https://host:6066") from None
        except OSError as error:
            raise WrongCall(f"--ca-file cannot be read: {error}", "Name a PEM file.") from None

    def _call(self, path: str, body: dict[str, Any] | None = None, **query: Any) -> Any:
        try:
            answer = self._http.request("GET" if body is None else "POST", f"/api{path}", json=body, params=query)
            content = answer.json()
        except httpx.TransportError as error:
            raise Unavailable(
                f"the console does not answer: {error or type(error).__name__}", strictness(error)
            ) from None
        except ValueError:
            raise Unavailable(f"the console answers with status {answer.status_code}, and not with JSON") from None
        if answer.is_success:
            return content
        raise (Unavailable if answer.is_server_error else WrongCall)(f"the console says: {content.get('error')}")

    def request(self, name: str, id_: str | None, request: Request) -> str:
        given = {key: value for key, value in asdict(request).items() if value}
        id_ = id_ or new_id(name)
        try:
            return str(self._call(f"/services/{quote(name, '')}/jobs", {"id": id_, **given})["id"])
        except Unavailable as error:
            raise Unavailable(error.cause, f"Repeat the request with --id {id_}, and it cannot run twice.") from None

    def status(self, id_: str) -> JobStatus:
        return _status(self._call(f"/jobs/{quote(id_, '')}"))

    def newest(self, services: list[str] | None, limit: int) -> list[JobStatus]:
        queries: list[dict[str, str]] = [{"service": name} for name in services or ()] or [{}]
        return [_status(job) for query in queries for job in self._call("/jobs", None, limit=limit, **query)["jobs"]]

    def retry(self, id_: str, *, accept: bool = False) -> None:
        self._call(f"/jobs/{quote(id_, '')}/retry", {"accept_changes": accept})

    def cancel(self, id_: str) -> None:
        self._call(f"/jobs/{quote(id_, '')}/cancel", {})

    def wait_for_job(self, id_: str, show: Callable[[JobStatus], None]) -> JobStatus:
        """A first signal cancels the job, and a second stops waiting for that."""
        status, heard, handled = self.status(id_), time.monotonic(), False
        with stop_signals() as signals:
            while status.is_open and not status.is_stuck and len(signals) < 2:
                time.sleep(0.5)
                try:
                    if signals and not handled:
                        self.cancel(id_)
                        handled = True
                    show(status := self.status(id_))
                    heard = time.monotonic()
                except Unavailable as error:
                    if time.monotonic() > heard + _PATIENCE:
                        raise IsmError(error.cause, f"The job {id_} goes on without this command.") from None
        return status
