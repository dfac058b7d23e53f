"""Streams bytes through OpenPGP. The library works on files and holds Python's lock, so it runs in a child process."""

import json
import os
import selectors
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Literal, cast

from ismstream.config.pgp import Pgp
from ismstream.files import pgp_process
from ismstream.model.errors import BadRow, Misconfigured, Unavailable
from ismstream.model.extras import from_extra

_CHUNK = 2**18
_ARMOR = b"-----BEGIN PGP MESSAGE-----"
Direction = Literal["read", "write"]


def decrypted(chunks: Iterable[bytes], keys: Pgp, name: str) -> Generator[bytes]:
    """Only its end shows that the file was whole and rightly signed. Raises BadRow there if it was not."""
    yield from _piped(rest := _one_message(chunks, name), keys, "read", name)
    deque(rest, 0)


def _one_message(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The library stops after the first of several in armor, and says nothing."""
    count, tail = 0, b""
    for chunk in chunks:
        if (count := count + (text := tail + chunk).count(_ARMOR)) > 1:
            raise BadRow(f"{name} holds several PGP messages", "Have each sent as a file of its own.")
        tail = text[1 - len(_ARMOR) :]
        yield chunk


def encrypted(chunks: Iterable[bytes], keys: Pgp, name: str) -> Generator[bytes]:
    return _piped(chunks, keys, "write", name)


def check_keys(keys: Pgp, direction: Direction) -> str:
    """Says what the keys do. Raises Misconfigured."""
    from_extra("pysequoia", "pgp")
    try:
        pgp_process.load_keys(_request(keys, direction, ""))
    except pgp_process.WrongKey as error:
        raise _wrong_key(str(error)) from None
    if direction == "write":
        b"".join(encrypted([], keys, "a test"))  # Only this finds a partner's key that has expired.
        done = ["encrypted"] * bool(keys.public_key) + ["signed"] * bool(keys.secret_key)
    else:
        done = ["decrypted"] * bool(keys.secret_key) + ["verified"] * bool(keys.public_key)
    return f"files are {' and '.join(done)} with PGP"


def _request(keys: Pgp, direction: Direction, name: str) -> pgp_process.Request:
    passphrase, armor = keys.passphrase and keys.passphrase.get_secret_value(), name.lower().endswith(".asc")
    return pgp_process.Request(direction == "read", keys.secret_key, passphrase or None, keys.public_key, armor)


def _wrong_key(cause: str) -> Misconfigured:
    return Misconfigured(cause, "Name files made by `gpg --export-secret-keys` and `gpg --export`, under pgp.")


def _piped(chunks: Iterable[bytes], keys: Pgp, direction: Direction, name: str) -> Generator[bytes]:
    from_extra("pysequoia", "pgp")
    command, pipe = [sys.executable, "-P", pgp_process.__file__], subprocess.PIPE
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child:
        try:
            # The passphrase goes through the pipe, where no other process can see it.
            yield from _exchange(child, json.dumps(_request(keys, direction, name)).encode() + b"\n", chunks)
            status, cause = child.wait(), cast(IO[bytes], child.stderr).read().decode(errors="replace").strip()
        finally:
            child.kill()
    if status == pgp_process.WRONG_KEY or (status == pgp_process.FAILED and direction == "write"):
        raise _wrong_key(f"PGP cannot {direction} {name}: {cause}")
    if status == pgp_process.FAILED:
        remedy = "Have it sent again whole, encrypted to pgp.secret_key and signed with pgp.public_key, without bzip2."
        raise BadRow(f"{name} is not accepted as a PGP message: {cause}", remedy)
    if status:
        raise Unavailable(f"the process that runs PGP has ended with status {status}: {cause[-200:]}")


def _exchange(child: "subprocess.Popen[bytes]", first: bytes, chunks: Iterable[bytes]) -> Generator[bytes]:
    inlet, outlet = cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
    rest, later = memoryview(first), filter(None, chunks)
    os.set_blocking(inlet.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(inlet, selectors.EVENT_WRITE)
        selector.register(outlet, selectors.EVENT_READ)
        while True:
            ready = [key.fileobj for key, _ in selector.select()]
            if outlet in ready:
                if not (data := outlet.read(_CHUNK)):
                    return
                yield data
            if inlet in ready:
                rest = rest or memoryview(next(later, b""))
                try:
                    has_more, rest = bool(rest), rest[inlet.write(rest) or 0 :]
                except BrokenPipeError:  # Its status will say why.
                    has_more = False
                if not has_more:
                    selector.unregister(inlet)
                    inlet.close()
