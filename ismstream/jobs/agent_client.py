"""The operations of `FileTransfer`, run in an agent over HTTP."""

import json
import ssl
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from ismstream.config.project import Project
from ismstream.jobs.file_transfer import OPERATIONS, FileTransfer
from ismstream.model.admission import Admission
from ismstream.model.errors import IsmError, Misconfigured, Unavailable

_SILENCE_SECONDS = 30


class _AgentClient:
    def __init__(self, project: Project, name: str, progress: Callable[[int], None]) -> None:
        import httpx  # Slow to load.

        self._name = f"the agent {name}"
        self._progress = progress
        link = project.settings.agents[name]
        try:
            trust = ssl.create_default_context(cafile=link.ca_file)
        except OSError as error:
            raise Misconfigured(f"ca_file {link.ca_file} cannot be read: {error}", "Name a PEM file.") from error
        self._http = httpx.Client(
            base_url=link.url,
            headers={"Authorization": f"Bearer {link.token.get_secret_value()}"},
            timeout=httpx.Timeout(_SILENCE_SECONDS, connect=link.connect_timeout),
            verify=trust,
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation not in OPERATIONS:
            raise AttributeError(operation)
        return partial(self._call, operation)

    def _call(self, operation: str, *arguments: Any) -> Any:
        import httpx

        try:
            with self._http.stream("POST", f"/v1/{operation}", json=to_jsonable_python(arguments)) as answer:
                if answer.status_code != 200:
                    raise self._refusal(answer.status_code)
                for line in map(json.loads, answer.iter_lines()):
                    if "result" in line:
                        kind = get_type_hints(getattr(FileTransfer, operation))["return"]
                        return TypeAdapter(kind).validate_python(line["result"])
                    if error := line.get("error"):
                        failure = Unavailable if error["kind"] == "Unavailable" else Misconfigured
                        raise failure(f"{self._name}: {error['cause']}", error["remedy"])
                    if operation == "copy":
                        self._progress(line["progress"])
        except (httpx.TransportError, json.JSONDecodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "Set its ca_file, and use the host name that the certificate gives."
                raise Misconfigured(f"the certificate of {self._name} is not accepted", remedy) from None
            raise Unavailable(f"{self._name} does not answer: {error or type(error).__name__}") from None
        raise Unavailable(f"{self._name} has hung up")

    def _refusal(self, status: int) -> IsmError:
        if status == 401:
            return Misconfigured(f"{self._name} refuses the token", "Give both ends the same one.")
        if status >= 500:
            return Unavailable(f"{self._name} answers with status {status}")
        return Misconfigured(f"{self._name} answers with status {status}", "Check its url and its version.")


def transfer_for(
    project: Project,
    agent: str | None,
    progress: Callable[[int], None] = lambda _: None,
    admit: Admission = nullcontext,
) -> FileTransfer:
    if agent is None:
        return FileTransfer(project.settings, project.folder, progress, admit)
    return cast(FileTransfer, _AgentClient(project, agent, progress))
