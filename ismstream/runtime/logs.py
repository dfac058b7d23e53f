import logging
import os
import sys


def set_up_logging(role: str) -> None:
    logging.basicConfig(
        stream=sys.stderr,
        level=logging.WARNING,
        format=f"%(asctime)s %(levelname)-7s {role:<9} %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    detailed = bool(os.environ.get("ISMSTREAM_DEBUG"))
    logging.getLogger("ismstream").setLevel(logging.DEBUG if detailed else logging.INFO)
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
