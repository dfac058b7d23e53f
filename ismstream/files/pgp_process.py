"""The child process of `pgp.py`. Its input is a request as a line of JSON, and then the bytes to work on."""

import json
import os
import sys
from typing import Any, NamedTuple

FAILED, WRONG_KEY = 3, 4
_PIPES = {"input": "/dev/stdin", "output": "/dev/stdout"}


class Request(NamedTuple):
    reads: bool
    secret_key: str | None
    passphrase: str | None
    public_key: str | None
    armor: bool


class WrongKey(Exception):
    pass


def _reason(error: BaseException) -> str:
    return " ".join(str(error).partition("Stack backtrace")[0].split())[:300]


def load_keys(request: Request) -> tuple[Any, list[Any]]:
    """What decrypts or signs, and the partner's keys."""
    import pysequoia

    file, own, partners = request.secret_key, None, []
    try:
        if file:
            secret = pysequoia.Tsk.from_file(file)
            own = (secret.decryptor if request.reads else secret.signer)(request.passphrase)
        if (file := request.public_key) and not (partners := pysequoia.Cert.split_file(file)):
            raise ValueError("it holds none")
    except Exception as error:
        hint = ". Is the passphrase right?" * (file == request.secret_key)
        raise WrongKey(f"the key in {file} cannot be used: {_reason(error)}{hint}") from None
    return own, partners


def _work(request: Request) -> None:
    import pysequoia

    (own, partners), pipes = load_keys(request), dict[str, Any](_PIPES)
    if request.reads:
        # The library wants a key or a password even for a message that is only signed.
        unlocking: dict[str, Any] = {"decryptor": own} if own else {"passwords": ["-"]}
        pysequoia.decrypt_file(store=(lambda _: partners) if partners else None, **pipes, **unlocking)
    elif partners:
        pysequoia.encrypt_file(recipients=partners, signer=own, armor=request.armor, **pipes)
    else:
        pysequoia.sign_file(own, armor=request.armor, **pipes)


def main() -> int:
    line = b"".join(iter(lambda: os.read(0, 1) or b"\n", b"\n"))  # A buffer would swallow what follows.
    try:
        _work(Request(*json.loads(line)))
    except Exception as error:
        print(_reason(error), file=sys.stderr)
        return WRONG_KEY if isinstance(error, WrongKey) else FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main())
