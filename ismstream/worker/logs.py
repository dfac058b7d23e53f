"""Log lines as text or JSON, without the Kafka clients' own messages."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

LOG_FORMAT = "ISMSTREAM_LOG_FORMAT"
_QUIET = "ISMSTREAM_QUIET"


class _JsonLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role, "message": record.getMessage()}
        # A message about a service begins with its name.
        if str(record.msg).startswith("%s: ") and isinstance(record.args, tuple):
            line["service"] = str(record.args[0])
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def _level() -> int:
    if os.environ.get("ISMSTREAM_DEBUG"):
        return logging.DEBUG
    return logging.WARNING if os.environ.get(_QUIET) else logging.INFO


def set_up_logging(role: str) -> None:
    logging.basicConfig(
        stream=sys.stderr,
        level=logging.WARNING,
        force=True,
        format=f"%(asctime)s %(levelname)-7s {role:<9} %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    if os.environ.get(LOG_FORMAT, "").lower() == "json":
        logging.getLogger().handlers[0].setFormatter(_JsonLines(role))
    detailed = _level() == logging.DEBUG
    logging.getLogger("ismstream").setLevel(_level())
    # The Kafka clients log every attempt to reconnect, with tracebacks. We report each outcome once.
    for library in (
        "faust",
        "mode",
        "aiokafka",
        "librdkafka",
        "asyncio",
        "aiohttp",
        "psycopg",
        "paramiko",
        "ismstream.processors",
    ):
        logging.getLogger(library).setLevel(logging.INFO if detailed else logging.CRITICAL + 1)


def keep_quiet() -> None:
    """Only warnings, from this process and those that it starts."""
    os.environ[_QUIET] = "1"
    logging.getLogger("ismstream").setLevel(_level())
