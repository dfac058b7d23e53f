"""`ismstream agent`: offers the operations of `FileTransfer` over HTTP, for the systems of its own config.

`POST /v1/OPERATION` takes the arguments as a JSON list. The answer is a line of JSON at least every second:
`{"progress": BYTES}`, and last `{"result": ...}` or `{"error": {"kind", "cause", "remedy"}}`.
"""

import asyncio
import json
import logging
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError, validate_call
from pydantic_core import to_jsonable_python

from ismstream.config.project import Project
from ismstream.jobs.file_transfer import OPERATIONS, FileTransfer
from ismstream.model.errors import IsmError, Misconfigured, Superseded, WrongCall
from ismstream.worker.http import bearer_of, is_same_token, tls_context

log = logging.getLogger("ismstream")
_MAX_REQUEST = 2**16
_AT_ONCE = 32


class _Call:
    def __init__(self, project: Project, operation: str, arguments: list[Any]) -> None:
        self.project = project
        self.operation = operation
        self.arguments = arguments
        self.done = 0
        self.is_wanted = True

    def _progress(self, done: int) -> None:
        self.done = done
        if not self.is_wanted:
            raise Superseded("the server has hung up")

    def run(self, turn: threading.Lock) -> dict[str, Any]:
        try:
            with turn, closing(FileTransfer(self.project.settings, self.project.folder, self._progress)) as transfer:
                self._progress(0)
                return {"result": to_jsonable_python(validate_call(getattr(transfer, self.operation))(*self.arguments))}
        except ValidationError:
            error: IsmError = Misconfigured("the request is not understood", "Give both ends the same version.")
        except IsmError as known:
            error = known
        log.warning("%s: %s", self.operation, error)
        return {"error": {"kind": type(error).__name__, "cause": error.cause, "remedy": error.remedy}}


def agent_app(project: Project, token: str) -> web.Application:
    threads = ThreadPoolExecutor(_AT_ONCE)
    turns: dict[int, threading.Lock] = defaultdict(threading.Lock)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_same_token(bearer_of(request), token):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    async def serve(request: web.Request) -> web.StreamResponse:
        try:
            call = _Call(project, request.match_info["operation"], list(await request.json()))
        except (ValueError, TypeError, RecursionError):
            raise web.HTTPBadRequest(text="The body must be a JSON list.") from None
        # A call that its server has given up must have ended before the next one touches the same file.
        tags = [str(one["tag"]) for one in call.arguments if isinstance(one, dict) and "tag" in one]
        turn = turns[hash(tags[0]) % 4096] if tags else threading.Lock()
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        running = asyncio.get_running_loop().run_in_executor(threads, call.run, turn)
        try:
            with suppress(ConnectionError):
                while (await asyncio.wait([running], timeout=0.25))[1]:
                    await response.write(json.dumps({"progress": call.done}).encode() + b"\n")
                await response.write(json.dumps(running.result()).encode() + b"\n")
        finally:
            call.is_wanted = False
        return response

    app = web.Application(middlewares=[guard], client_max_size=_MAX_REQUEST)
    app.router.add_post(f"/v1/{{operation:{'|'.join(OPERATIONS)}}}", serve)
    return app


def run_agent(project: Project) -> None:
    if (config := project.settings.agent) is None:
        raise WrongCall(
            "ismstream.yaml has no `agent`", 'Add agent: {listen: "127.0.0.1:7810", token: "${AGENT_TOKEN}"}.'
        )
    if not (config.cert_file or config.is_loopback):
        log.warning("without cert_file the token crosses the network in clear")
    web.run_app(
        agent_app(project, config.token.get_secret_value()),
        host=config.host,
        port=config.port,
        ssl_context=tls_context(config.cert_file, config.key_file),
        access_log=None,
        shutdown_timeout=1,
        print=lambda _: log.info("the agent listens on %s", config.listen),
    )
