"""Serves the console as Faust web views. The Faust app is never started, so it stays up when Kafka is down."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import faust
from aiohttp import web
from aiohttp.typedefs import Handler
from faust.web import View
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from pydantic_core import to_json

from ismstream.console.access import Access, Visitor, is_cross_site
from ismstream.console.api import ENDPOINTS, Call, Endpoint, NotFound
from ismstream.console.detail import Details
from ismstream.console.monitoring import Health, Monitoring
from ismstream.console.openapi import openapi
from ismstream.console.pages import PAGES, POLICY, Page, render
from ismstream.console.watch import Watch
from ismstream.console.wording import in_console_words
from ismstream.model.errors import IsmError, Unavailable
from ismstream.worker.context import Context
from ismstream.worker.http import tls_context
from ismstream.worker.threads import TICK

log = logging.getLogger("ismstream")
MAX_REQUEST = 2**16
_OPEN = {"/healthz", "/livez", "/readyz", "/sign-in"}
_HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
Serve = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content), status=status, content_type="application/json")


def _html(template: str, status: int = 200, **values: Any) -> web.Response:
    return web.Response(text=render(template, **values), status=status, content_type="text/html")


def _root(request: web.Request) -> str:
    """Every link is relative, so that the console works under any path of a proxy."""
    return "../" * (request.rel_url.raw_path.count("/") - 1) or "./"


def _faults(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, one['loc'])) or 'the body'}: {one['msg']}" for one in error.errors())


def _status_of(error: IsmError) -> int:
    return 404 if isinstance(error, NotFound) else 503 if isinstance(error, Unavailable) else 409


class Server:
    """Checks each HTTP request's token, and routes it to a page or an endpoint."""

    def __init__(self, context: Context, *, has_console: bool) -> None:
        self.config = config = context.assignment.project.settings.console
        assert config is not None
        self._context = context
        self._has_console = has_console
        self._access = Access(config, context.state.database, context.cluster.prefix)
        self.watch = Watch(context, config.stuck_after)
        self._details = Details(context, self.watch)
        self._monitoring = monitoring = Monitoring(context, self.watch)
        options = {"middlewares": [self._guard], "client_max_size": MAX_REQUEST}
        self._faust = faust.App(context.cluster.prefix, web_application_options=options, env_prefix="ISMSTREAM_FAUST_")
        routes: dict[str, dict[str, Serve]] = {
            "/healthz": {"get": partial(self._health, monitoring.health)},
            "/livez": {"get": partial(self._health, monitoring.liveness)},
            "/readyz": {"get": partial(self._health, monitoring.readiness)},
            "/metrics": {"get": self._metrics},
        }
        if has_console:
            routes |= {path: {"get": partial(self._page, page)} for path, page in PAGES.items()}
            routes |= {"/sign-in": {"get": self._ask, "post": self._sign_in}, "/sign-out": {"post": self._sign_out}}
            routes |= {"/api/openapi.json": {"get": self._describe}}
            for endpoint in ENDPOINTS:
                routes.setdefault(endpoint.path, {})[endpoint.method.lower()] = partial(self._answer, endpoint)
        for path, methods in routes.items():
            self._faust.web.add_view(
                type(
                    "Route",
                    (View,),
                    {"view_name": path, "view_path": path, **{name: _method(one) for name, one in methods.items()}},
                )
            )
        self.app: web.Application = self._faust.web.web_app  # type: ignore[attr-defined]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """In front of every route, so that none can be added without it."""
        visitor, may_ask = self._access.of(request), "state" not in self.watch.down
        has_ended = partial(self._access.has_ended, visitor, may_ask=may_ask)
        if visitor.session is not None and await asyncio.to_thread(has_ended):
            visitor = Visitor()
        request["visitor"], right, way = visitor, visitor.right, visitor.way
        changes = request.method not in ("GET", "HEAD")
        is_own_page = request.path == "/sign-in" or "X-Requested-With" in request.headers
        try:
            if right is None and request.path not in _OPEN:
                response: web.StreamResponse = self._refuse(
                    request, 401, "a valid token is needed, as Authorization: Bearer"
                )
                response.headers["WWW-Authenticate"] = "Bearer"
            elif changes and (is_cross_site(request) or (way == "console" and not is_own_page)):
                response = _json({"error": "a request from another site is refused"}, 403)
            elif changes and right == "read" and request.path not in ("/sign-in", "/sign-out"):
                response = _json({"error": "this token is read-only"}, 403)
            else:
                response = await handler(request)
        except web.HTTPException as error:
            response = self._refuse(request, error.status, str(error.text))
        except ValidationError as error:
            response = self._refuse(request, 400, _faults(error))
        except IsmError as error:
            response = await asyncio.to_thread(self._refuse, request, _status_of(error), str(error))
        except Exception:
            log.exception("unexpected error in %s", request.path.encode("unicode_escape").decode())
            response = self._refuse(request, 500, "unexpected error. The log has the traceback")
        response.headers.update(_HEADERS)
        return response

    def _refuse(self, request: web.Request, status: int, text: str) -> web.Response:
        text = in_console_words(text) if request["visitor"].way == "console" else text
        if request.method != "GET" or request.path.startswith(("/api/", "/metrics")) or not self._has_console:
            return _json({"error": text}, status)
        if request["visitor"].right is None:
            return _html("sign_in", status, wrong=False, root=_root(request), then=request.raw_path)
        return _html("error", status, error=text, **self._frame(request))

    def _frame(self, request: web.Request) -> dict[str, Any]:
        down = dict(self.watch.down)
        return {
            "path": request.path,
            "project": self._context.cluster.prefix,
            "root": _root(request),
            "may_write": request["visitor"].right == "write",
            "user": request["visitor"].name,
            "down": down,
        }

    def _call(self, request: web.Request) -> Call:
        if "\0" in request.path or any("\0" in value for value in request.query.values()):
            raise NotFound("there is no such name")
        visitor = request["visitor"]
        caller = f"{f'{visitor.name}, by ' if visitor.name else ''}{visitor.way} from {request.remote}"
        return Call(
            self._context, self._details, caller, visitor.way == "console", dict(request.query), **request.match_info
        )

    async def _page(self, page: Page, request: web.Request) -> web.Response:
        def make() -> web.Response:
            template, values = page(self._call(request), self.watch)
            return _html(template, **values, **self._frame(request))

        return await asyncio.to_thread(make)

    async def _answer(self, endpoint: Endpoint, request: web.Request) -> web.Response:
        try:
            body = (await request.read()).strip()
            given = json.loads(body) if body else dict(request.query)
            if body and isinstance(given, dict):
                for name in request.query.keys() & endpoint.arguments.model_fields.keys():
                    if name in given:
                        return _json({"error": f"{name} is in both the query and the body. Give it once"}, 400)
                    given[name] = request.query[name]
            if "\\u0000" in json.dumps(given):
                raise ValueError
            arguments = endpoint.arguments.model_validate(given)
        except ValidationError as error:
            return _json({"error": _faults(error)}, 400)
        except (ValueError, RecursionError):
            return _json({"error": "the body must be a JSON object, and no value may hold a NUL"}, 400)
        return await asyncio.to_thread(lambda: _json(endpoint.handler(self._call(request), arguments)))

    async def _describe(self, _: web.Request) -> web.Response:
        return _json(openapi())

    async def _health(self, check: Callable[[], Health], _: web.Request) -> web.Response:
        health = check()
        return _json(asdict(health), 200 if health.ok else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=await asyncio.to_thread(self._monitoring.metrics), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _ask(self, _: web.Request) -> web.Response:
        return _html("sign_in", wrong=False, root="./", then="")

    async def _sign_in(self, request: web.Request) -> web.Response:
        try:
            form = await request.post()
        except (ValueError, LookupError):
            raise web.HTTPBadRequest(text="the form cannot be read") from None
        then = str(form.get("then", ""))
        if (token := self._access.known_token(str(form.get("token", "")).strip())) is None:
            log.warning("a sign-in from %s is refused", request.remote)
            await asyncio.sleep(0.5)
            return _html("sign_in", 401, wrong=True, root="./", then=then.encode(errors="replace").decode())
        is_own = (
            then.startswith(("/services/", "/jobs", "/dead-letters", "/audit"))
            and then.isascii()
            and then.isprintable()
        )
        response = web.Response(status=303, headers={"Location": f".{then}" if is_own else "./"})
        self._access.sign_in(request, response, token)
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._access.sign_out, request["visitor"])
        response = _json({"message": "Signed out"})
        response.del_cookie(self._access.cookie)
        return response


def _method(serve: Serve) -> Callable[..., Awaitable[web.StreamResponse]]:
    async def method(_: View, request: web.Request, **_path: str) -> web.StreamResponse:
        return await serve(request)

    return method


async def _serve(context: Context, has_console: bool) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    server = Server(context, has_console=has_console)
    assert context.listener is not None and server.config is not None
    server.watch.start()
    runner = web.AppRunner(server.app, access_log=None)
    await runner.setup()
    await web.SockSite(
        runner, context.listener, ssl_context=tls_context(server.config.cert_file, server.config.key_file)
    ).start()
    while not context.stop.is_set():
        await asyncio.sleep(TICK)


def run_console(context: Context) -> None:
    asyncio.new_event_loop().run_until_complete(_serve(context, True))


def run_monitor(context: Context) -> None:
    """Only the metrics and the health checks, for roles that run without the console."""
    asyncio.new_event_loop().run_until_complete(_serve(context, False))
