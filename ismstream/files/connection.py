"""A connection to a system of files. It tries the fallback servers in turn, and gives each error a remedy."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from ismstream.config.kinds import STORES
from ismstream.config.stores import Address, StoreSystem
from ismstream.files.stores.store import Store
from ismstream.model.errors import IsmError, Misconfigured, Unavailable
from ismstream.model.handlers import load_handler

log = logging.getLogger("ismstream")
Opener = Callable[[StoreSystem, Address], Store]
_TRUSTED_SECONDS = 2  # for which an idle connection is taken to be alive
_FALLBACK_SECONDS = 600  # after which the first server is tried again
_LASTING = {errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EEXIST, errno.EXDEV, errno.ELOOP}


def _opener(system: StoreSystem, scheme: str, folder: Path) -> Opener:
    if system.handler:
        return load_handler(system.handler, folder, passing=(OSError,))
    if scheme in STORES.built_in:
        return cast(Opener, STORES.load(scheme))
    if path := STORES.path(scheme):
        return load_handler(path, folder, passing=(OSError,))
    raise Misconfigured(f"no store is installed for {scheme}://", "Install its package, or correct the URL.")


class StoreConnection:
    """For one thread at a time."""

    def __init__(self, name: str, system: StoreSystem, folder: Path) -> None:
        self.name = name
        self.system = system
        self._folder = folder
        self._addresses = system.addresses
        self._store: Store | None = None
        self._opened_at = self._used_at = 0.0

    @contextmanager
    def _errors(self, address: Address) -> Iterator[None]:
        place = self.name if len(self._addresses) == 1 else f"{self.name} ({address})"
        try:
            yield
        except UnicodeEncodeError as error:
            raise Misconfigured(
                f"{place}: {error.object[error.start : error.end]!r} in a name cannot be written in {error.encoding}",
                "Change the name, or the system's name_encoding.",
            ) from error
        except OSError as error:
            self.close()
            cause = f"{place}: {error.strerror or error}{f': {error.filename}' if error.filename else ''}"
            if isinstance(error, PermissionError) or error.errno in _LASTING:
                raise Misconfigured(cause, "Check the path, and the user's rights there.") from error
            raise Unavailable(cause) from error

    def _open(self, address: Address) -> Store:
        with self._errors(address):
            store = _opener(self.system, address.scheme, self._folder)(self.system, address)
        if not isinstance(store, Store):
            raise Misconfigured(f"the store of {self.name} is no ismstream.files.stores.store.Store", "Subclass it.")
        return store

    def _connect(self, addresses: list[Address]) -> Store:
        again = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_attempt(self.system.attempts),
            wait=wait_fixed(self.system.attempt_pause),
            reraise=True,
        )
        failures: list[IsmError] = []
        for address in addresses:
            try:
                store = again(self._open, address)
            except Unavailable as error:
                failures.append(error)
                continue
            if failures:
                log.warning("%s; going on with %s", failures[-1], address)
            return store
        raise Unavailable("; ".join(failure.cause for failure in failures))

    def _is_usable(self, store: Store, wanted: list[Address], *, pinned: bool) -> bool:
        now = time.monotonic()
        overstayed = not pinned and store.address != wanted[0] and now > self._opened_at + _FALLBACK_SECONDS
        return (
            store.address in wanted and not overstayed and (now < self._used_at + _TRUSTED_SECONDS or store.is_alive())
        )

    @contextmanager
    def use(self, server: str | None = None) -> Iterator[Store]:
        """With `server`, the one of that `Address.key` and no other."""
        wanted = [address for address in self._addresses if server in (None, address.key)]
        if not wanted:
            raise Misconfigured(
                f"a file is under way to {server}, which is no longer a server of {self.name}",
                "Put it back, as a fallback if need be, until the file has arrived.",
            )
        if self._store is None or not self._is_usable(self._store, wanted, pinned=server is not None):
            self.close()
            self._store, self._opened_at = self._connect(wanted), time.monotonic()
        self._used_at = time.monotonic()
        with self._errors(self._store.address):
            yield self._store
        self._used_at = time.monotonic()

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
        self._store = None
