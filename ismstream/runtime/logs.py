import logging
import os
import sys

_QUIET = "ISMSTREAM_QUIET"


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
    detailed = _level() == logging.DEBUG
    logging.getLogger("ismstream").setLevel(_level())
    # The Kafka clients log every attempt to reconnect, with tracebacks. We report each outcome once.
    for library in (
        "faust",
        "mode",
        "aiokafka",
        "librdkafka",
        "asyncio",
        "psycopg",
        "paramiko",
        "ismstream.processors",
    ):
        logging.getLogger(library).setLevel(logging.INFO if detailed else logging.CRITICAL + 1)


def keep_quiet() -> None:
    """Only warnings, from this process and those that it starts."""
    os.environ[_QUIET] = "1"
    logging.getLogger("ismstream").setLevel(_level())
