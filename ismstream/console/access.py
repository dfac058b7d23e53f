"""Who may do what: tokens, the sign-in cookie, and the refusal of cross-site requests."""

import hashlib
import hmac
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address, ip_network
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web

from ismstream.config.console import Console
from ismstream.model.errors import IsmError
from ismstream.state import sessions
from ismstream.state.database import StateDatabase
from ismstream.worker.http import bearer_of, is_same_token

Right = Literal["write", "read"]
SESSION_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Visitor:
    right: Right | None = None
    name: str | None = None
    way: Literal["api", "console"] = "console"
    session: tuple[str, int] | None = None  # its id and its end


class Access:
    def __init__(self, config: Console, state: StateDatabase, project: str) -> None:
        given = [(config.token, Visitor("write")), (config.read_token, Visitor("read"))]
        given += [
            (one.token, Visitor("read" if one.read_only else "write", name)) for name, one in config.tokens.items()
        ]
        self._tokens = {token.get_secret_value(): visitor for token, visitor in given if token}
        self._config = config
        self._state = state
        self._ended: set[str] = set()  # as last known, for while the state database is down
        self.cookie = f"ismstream_{project}_{config.port}"  # A browser shares a host's cookies among ports and paths.

    def known_token(self, token: str | None) -> str | None:
        return next((own for own in self._tokens if is_same_token(token, own)), None)

    @staticmethod
    def _signature(token: str, session: str) -> str:
        """By the token itself, so that changing it signs its users out."""
        return hmac.new(token.encode(), session.encode(), hashlib.sha256).hexdigest()

    def sign_in(self, request: web.Request, response: web.StreamResponse, token: str) -> None:
        session = f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(16)}"
        secure = self._config.cert_file is not None or request.headers.get("X-Forwarded-Proto") == "https"
        value = f"{session}.{self._signature(token, session)}"
        response.set_cookie(
            self.cookie, value, max_age=SESSION_SECONDS, httponly=True, samesite="Strict", secure=secure
        )

    def sign_out(self, visitor: Visitor) -> None:
        if visitor.session:
            self._ended.add(visitor.session[0])
            sessions.end_session(self._state, *visitor.session)

    def has_ended(self, visitor: Visitor, *, may_ask: bool) -> bool:
        with suppress(IsmError):
            self._ended |= sessions.ended(self._state) if may_ask else set()
        return bool(visitor.session and visitor.session[0] in self._ended)

    def of(self, request: web.Request) -> Visitor:
        """A proxy may add a token to the pages' requests, or one of its own beside the cookie."""
        if token := self.known_token(bearer_of(request)):
            is_page = request.headers.get("X-Requested-With") == "console"
            return self._named(request, replace(self._tokens[token], way="console" if is_page else "api"))
        session, _, signature = request.cookies.get(self.cookie, "").rpartition(".")
        until, _, id_ = session.partition(".")
        if session.isascii() and until.isdecimal() and len(until) < 12 and int(until) > time.time():
            for own, visitor in self._tokens.items():
                if is_same_token(signature, self._signature(own, session)):
                    return self._named(request, replace(visitor, session=(id_, int(until))))
        return Visitor(way="console" if bearer_of(request) is None or request.path == "/sign-in" else "api")

    def _named(self, request: web.Request, visitor: Visitor) -> Visitor:
        """A proxy's name for its user comes before the token's."""
        user = request.headers.get(self._config.user_header, "") if self._config.user_header else ""
        with suppress(ValueError):
            if user and any(
                ip_address(request.remote or "") in ip_network(one) for one in self._config.trusted_proxies
            ):
                return replace(visitor, name="".join(filter(str.isprintable, user))[:100])
        return visitor


def is_cross_site(request: web.Request) -> bool:
    """Another port of this host is another site too, which SameSite does not see."""
    if (connection := request.headers.get("Sec-Fetch-Site")) is not None:
        return connection not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and urlsplit(origin).netloc not in (request.host, request.headers.get("X-Forwarded-Host"))
