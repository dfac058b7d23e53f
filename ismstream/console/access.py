"""Who may do what: tokens, the sign-in cookie, and the refusal of cross-site requests."""

import hashlib
import hmac
import time
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import SecretStr

from ismstream.config.console import Console
from ismstream.worker.http import bearer_of, is_same_token

Right = Literal["write", "read"]
SESSION_SECONDS = 12 * 3600


class Access:
    def __init__(self, config: Console) -> None:
        given: dict[Right, SecretStr | None] = {"write": config.token, "read": config.read_token}
        self._tokens = {right: token.get_secret_value() for right, token in given.items() if token}
        self._is_secure = config.cert_file is not None
        self.cookie = f"ismstream_{config.port}"  # A browser shares a host's cookies among its ports.

    def right_of(self, token: str | None) -> Right | None:
        return next((right for right, own in self._tokens.items() if is_same_token(token, own)), None)

    def _signature(self, right: Right, until: str) -> str:
        """By the token itself, so that changing it signs its users out."""
        return hmac.new(self._tokens[right].encode(), f"{right} {until}".encode(), hashlib.sha256).hexdigest()

    def sign_in(self, request: web.Request, response: web.StreamResponse, right: Right) -> None:
        until = str(int(time.time()) + SESSION_SECONDS)
        secure = self._is_secure or request.headers.get("X-Forwarded-Proto") == "https"
        value = f"{until}.{self._signature(right, until)}"
        response.set_cookie(
            self.cookie, value, max_age=SESSION_SECONDS, httponly=True, samesite="Strict", secure=secure
        )

    def of(self, request: web.Request) -> tuple[Right | None, str]:
        """The caller's right, and the way by which it came."""
        if (token := bearer_of(request)) is not None:
            return self.right_of(token), "api"
        until, _, signature = request.cookies.get(self.cookie, "").partition(".")
        if not (until.isascii() and until.isdecimal() and len(until) < 12 and int(until) > time.time()):
            return None, "console"
        return next(
            (right for right in self._tokens if is_same_token(signature, self._signature(right, until))), None
        ), "console"


def is_cross_site(request: web.Request) -> bool:
    """Another port of this host is another site too, which SameSite does not see."""
    if (connection := request.headers.get("Sec-Fetch-Site")) is not None:
        return connection not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and urlsplit(origin).netloc != request.host
