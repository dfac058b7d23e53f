"""A bucket of an object store, such as Google's or Azure's. It has no directories, no rename and no append."""

import posixpath
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from ismstream.config.stores import Address, StoreSystem
from ismstream.files.stores.store import CHUNK, Stamp, Store
from ismstream.model.errors import Misconfigured
from ismstream.model.extras import from_extra

PART = 16 * 2**20  # of an upload, which may have 10,000


def key_of(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


def options_of(system: StoreSystem) -> dict[str, str]:
    return {name.lower(): value.get_secret_value() for name, value in system.options.items()}


def _cause(error: Exception) -> str:
    """Without the server's whole answer, which can repeat the request's credentials."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    return re.sub(r"\?[^ ]*", "", re.split(r"[<\n{]", text)[0]).rstrip(": ")[:300] + (f" ({code[1]})" if code else "")


class ObjectStore(Store):
    keeps_times = False

    def __init__(self, system: StoreSystem, address: Address) -> None:
        super().__init__(system, address)
        self._library = from_extra("obstore", "cloud")
        self._errors = from_extra("obstore.exceptions", "cloud")
        settings = self.settings()
        client = {
            "allow_http": settings.get("endpoint", "").startswith("http://"),
            "connect_timeout": timedelta(seconds=system.connect_timeout),
            "read_timeout": timedelta(seconds=system.timeout),
            "timeout": timedelta(days=1),  # for a whole download
        }
        try:
            self._bucket = from_extra("obstore.store", "cloud").from_url(
                f"{address.scheme}://{address.host}",
                client_options=client,
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=system.timeout)},
                **settings,
            )
        except (self._errors.BaseError, ValueError) as error:
            raise Misconfigured(f"{address}: {_cause(error)}", "Correct the system's url or its options.") from None
        with self.errors():  # Else a missing bucket would pass for an empty one.
            self._library.list_with_delimiter(self._bucket, key_of(f"{address.directory}/.ismstream-none"))

    def settings(self) -> dict[str, Any]:
        return options_of(self.system)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(_cause(error)) from None
        except (self._errors.BaseError, OSError) as error:
            is_refusal = re.search(r"\b(40[013] [A-Z]|NoSuchBucket|ContainerNotFound|[Ii]nvalid path)", str(error))
            raise (PermissionError if is_refusal else OSError)(_cause(error)) from None

    def _stamp(self, about: dict[str, Any]) -> Stamp:
        return about["size"], float(int(about["last_modified"].timestamp()))  # Only a listing has fractions.

    def _look(self, path: str) -> Stamp:
        with self.errors():
            return self._stamp(self._library.head(self._bucket, key_of(path)))

    def stamp(self, path: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return self._look(path)
        return None

    def size(self, path: str) -> int | None:
        return stamp[0] if (stamp := self.stamp(path)) else None

    def modified(self, path: str) -> float | None:
        return self._look(path)[1]

    def read(self, path: str) -> Generator[bytes]:
        return self.read_from(path, 0)

    def read_from(self, path: str, offset: int) -> Generator[bytes]:
        if offset and offset >= self._look(path)[0]:
            return
        with self.errors():
            answer = self._library.get(
                self._bucket, key_of(path), options={"range": {"offset": offset}} if offset else {}
            )
            yield from map(bytes, answer.stream(CHUNK))

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """The object appears only when the upload is closed, which an error leaves undone."""
        with self.errors():
            upload = self._library.open_writer(self._bucket, key_of(path), buffer_size=PART, max_concurrency=2)
        for chunk in filter(None, chunks):
            with self.errors():
                upload.write(chunk)
        with self.errors():
            upload.close()

    def rename(self, path: str, new: str) -> None:
        """Two steps, so a crash between them makes the next attempt copy it again."""
        with self.errors():
            self._library.copy(self._bucket, key_of(path), key_of(new))
        self.remove(path)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), self.errors():
            self._library.delete(self._bucket, key_of(path))

    def names(self, directory: str) -> list[str]:
        return list(self.listing(directory, lambda _: True))

    def listing(self, directory: str, wanted: Callable[[str], bool]) -> dict[str, Stamp]:
        with self.errors():
            objects = self._library.list_with_delimiter(self._bucket, key_of(directory) or None)["objects"]
        inside = (about for about in objects if about["path"] != key_of(directory))  # Consoles make such a folder.
        return {name: self._stamp(about) for about in inside if wanted(name := posixpath.basename(about["path"]))}
