"""Where a run answers over HTTP, and with which token."""

import logging
import secrets
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import SecretStr, ValidationError

from ismstream.config.console import Console
from ismstream.config.project import Project
from ismstream.model.errors import WrongCall

log = logging.getLogger("ismstream")
_PORTS = {"console": 0, "producer": 1, "processor": 2, "sink": 3}  # above the console's


def open_endpoint(project: Project, roles: Sequence[str], listen: str | None) -> tuple[Project, socket.socket]:
    """Returns the project with the address and the token that are in force."""
    config = project.settings.console or Console()
    port = config.port and config.port + min(_PORTS[role] for role in roles)
    own = {name: getattr(config, name) for name in ("token", "read_token", "tokens")}
    try:
        wanted = Console.model_validate(own | {"listen": listen or f"{config.listen.rpartition(':')[0]}:{port}"})
    except ValidationError as error:
        raise WrongCall(f"--listen: {error.errors()[0]['ctx']['error']}") from None
    if config.cert_file:
        from ismstream.worker.http import tls_context  # Slow to load.

        tls_context(config.cert_file, config.key_file)
    listener = _bind(wanted, insist=bool(listen or (config.given("listen") and "console" in roles)))
    address = f"{wanted.listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
    token = config.token or (None if config.tokens else SecretStr(_own_token(project)))
    url = f"http{'s' * bool(config.cert_file)}://{address}"
    if "console" in roles:
        with suppress(OSError):
            (project.home / "console.url").write_text(url)
    log.info("the %s on %s", "console is" if "console" in roles else "metrics and health checks are", url)
    if token and config.token is None:  # Anything but a terminal may be a log.
        where = token.get_secret_value() if sys.stdout.isatty() else f"in {project.home / 'console.token'}"
        print(f"Sign in at {url} with the token {where}", flush=True)
    if not (config.cert_file or wanted.is_loopback):
        log.warning("without console.cert_file the token crosses the network in clear")
    console = config.model_copy(update={"listen": address, "token": token})
    return replace(project, settings=project.settings.model_copy(update={"console": console})), listener


def _bind(config: Console, *, insist: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    for port in (config.port,) if insist else (config.port, 0):
        try:
            return socket.create_server((config.host, port), family=family)
        except OSError as error:
            cause = error.strerror
    raise WrongCall(
        f"the console cannot listen on {config.listen}: {cause}", "Change console.listen, or give --listen."
    )


def _own_token(project: Project) -> str:
    """It is kept, so that a restart signs nobody out."""
    file, token = project.home / "console.token", secrets.token_urlsafe(24)
    with suppress(OSError):
        project.home.mkdir(exist_ok=True)
        file.touch(0o600)
        if kept := file.read_text().strip():
            return kept
        file.write_text(token)
    return token
