"""What the HTTP servers share: tokens and TLS."""

import hmac
import ssl

from aiohttp import web

from ismstream.model.errors import WrongCall


def bearer_of(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def is_same_token(given: str | None, token: str | None) -> bool:
    return bool(given and token) and hmac.compare_digest(str(given).encode(errors="replace"), str(token).encode())


def tls_context(cert_file: str | None, key_file: str | None) -> ssl.SSLContext | None:
    if cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise WrongCall(
            f"the certificate {cert_file} or its key cannot be loaded: {error}",
            "Name PEM files in cert_file and key_file. The key may have no password.",
        ) from None
    return context
