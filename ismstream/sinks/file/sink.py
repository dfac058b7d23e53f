"""A sink that writes files: what each block's file holds, what it is called, and whether it may be written."""

import posixpath
import shlex
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from ismstream.config.format import Format
from ismstream.config.project import Project
from ismstream.files.connection import StoreConnection
from ismstream.files.names import fill_name, locate, temp_path
from ismstream.files.publication import Staged, in_the_way, placed
from ismstream.files.stores.store import Ability, Store
from ismstream.files.writers.choice import file_writer
from ismstream.files.writers.record_kinds import without_master
from ismstream.files.writers.writer import Content, FileWriter
from ismstream.model.columns import KIND
from ismstream.model.errors import Misconfigured, WrongTask
from ismstream.model.handlers import load_handler
from ismstream.model.parameters import Parameters
from ismstream.sinks.block_parameters import block_parameters, moments
from ismstream.sinks.delivery import Delivery
from ismstream.state.journal import TempFile


@dataclass
class Draft:
    """A block's file, without the rows that had been rejected when it was made."""

    name: str
    content: Content
    rows: int
    server: str | None = None  # If given, `name` is a path on it.
    about: Parameters = field(default_factory=dict)  # what its job is told of it


@dataclass
class Rendered:
    """The rows for one file."""

    delivery: Delivery
    sink: "FileSink"
    rows: pa.Table | None = None
    records: pa.Table | None = None
    positions: Sequence[int] = ()  # of the rows, among the block's
    draft: Draft | None = None  # None if there is no row to write
    left_out: int = -1  # how many rows had been rejected when it was drafted


def connection_of(project: Project, service: str, sink: str, name: str) -> StoreConnection:
    """The system with the sink's own settings, unless the sink is gone from the configuration."""
    config, system = project.services[service].sinks.get(sink), project.settings.store(name)
    return StoreConnection(name, config.overriding(system) if config else system, project.folder)


class FileSink:
    def __init__(self, project: Project, service: str, name: str, connection: StoreConnection) -> None:
        self.name = name
        self.connection = connection
        self._project = project
        self._service_name = service
        self._service = project.services[service]
        self.config = self._service.sinks[name]
        self.of_table: Parameters = {}  # where it writes one of several
        self._matching: tuple[str, bytes] | None = None  # the last file found to begin with this head

    @cached_property
    def writer(self) -> FileWriter:
        return self.writer_of(self.config.file_format)

    def writer_of(self, layout: Format, work_key: str | None = None) -> FileWriter:
        zone, ascii_mode = self._service.source.timezone, self.connection.system.transfer_mode == "ascii"
        return file_writer(layout, zone, ascii_mode=ascii_mode, pgp=self.config.pgp, work_key=work_key)

    @cached_property
    def handler(self) -> Callable[[Parameters], object] | None:
        return load_handler(self.config.file_handler, self._project.folder) if self.config.file_handler else None

    def abilities(self, store: Store) -> set[Ability]:
        """Returns what the server lacks, and raises if no block could be written for that."""
        lacking, system = store.lacks(), self.connection.name
        if "rename" in lacking and store.system.rename:
            raise Misconfigured(
                f"{system} cannot rename a file, so a receiver could see half of one, or get one twice after a crash",
                "Allow renames on the server, or accept that with rename: false on the system.",
            )
        if "append" in lacking and self.config.if_exists == "append":
            raise Misconfigured(
                f"{system} cannot append to a file, so it cannot keep earlier rows and take new ones under one name",
                "Allow it on the server, or name a file for each block, with #JOB_ORDER#.",
            )
        return lacking

    def _file_name(self, parameters: Parameters) -> str:
        if self.handler is None:
            return fill_name(str(self.config.file), parameters, moments(self._service, parameters))
        if not isinstance(name := self.handler(dict(parameters)), str):
            raise Misconfigured(f"the handler {self.config.file_handler} returned {name!r}", "It must return a name.")
        return name

    def render_all(self, delivery: Delivery) -> list[Rendered]:
        return [self.render(delivery)]

    def render(self, delivery: Delivery) -> Rendered:
        if delivery.block is None or not delivery.routed.count(self.name):
            return Rendered(delivery, self)
        return self.render_rows(delivery, delivery.routed.rows(self.name), delivery.routed.positions(self.name))

    def render_rows(self, delivery: Delivery, rows: pa.Table, positions: Sequence[int]) -> Rendered:
        encoded = self.writer.encode(rows)
        delivery.reject(self.name, f"a file in {self.connection.name}", encoded.rejected, positions)
        rendered = Rendered(delivery, self, rows, encoded.records, positions)
        self.redraft(rendered)
        return rendered

    def redraft(self, rendered: Rendered) -> bool:
        """Leave out the rows that have been rejected since the last draft. Returns whether there were any."""
        delivery, rows, records = rendered.delivery, rendered.rows, rendered.records
        if rows is None or records is None:
            return False
        self._reject_details(delivery, rendered.positions)
        left_out = delivery.bad_rows.left_out_of(self.name)
        left_out = left_out and left_out.intersection(rendered.positions)
        if len(left_out) == rendered.left_out:
            return False
        rendered.left_out = len(left_out)
        if left_out:
            kept = pa.array([position not in left_out for position in rendered.positions])
            rows, records = rows.filter(kept), records.filter(kept)
        rendered.draft = self.draft(delivery, rows, records)
        return True

    def _reject_details(self, delivery: Delivery, positions: Sequence[int]) -> None:
        if (kinds := self.writer.layout.records) and KIND in (source := delivery.routed.source).column_names:
            kept = set(positions) - delivery.bad_rows.left_out_of(self.name)
            reasons = without_master(kinds, source[KIND].to_pylist(), kept) if len(kept) < source.num_rows else {}
            delivery.reject(self.name, f"a file in {self.connection.name}", reasons, range(source.num_rows))

    def draft(self, delivery: Delivery, rows: pa.Table, records: pa.Table) -> Draft | None:
        if not rows.num_rows:
            return None
        parameters = block_parameters(self._service_name, self._service, delivery.entry, rows.num_rows)
        parameters |= self.of_table
        name = self._file_name(parameters)
        return Draft(name, self.writer.content(rows, records, {**parameters, "TGT_FILE_NAME": name}), rows.num_rows)

    def upload(self, draft: Draft, block: int, announce: Callable[[TempFile], None]) -> tuple[Staged, bytes]:
        """Returns the file and its bytes as they are stored. `announce` is called before it is written."""
        data = b"".join(draft.content)
        with self.connection.use(draft.server) as store:
            path = draft.name if draft.server else locate(store, draft.name)
            store.ensure_directory(posixpath.dirname(path))
            file = Staged(store.address.key, None, path, self.config.if_exists, len(data), volume=store.volume())
            if not store.system.rename:
                return file, data
            temp = temp_path(store, path, f"{block}-{uuid.uuid4().hex}")
            announce(TempFile(file.server, temp, block))
            store.put(temp, data)
            if len(store.forms) == 1:
                return replace(file, temp=temp, head=len(draft.content.head)), data
            size = store.size(temp) if store.system.check_size or file.if_exists == "append" else None
            form = next((form for form in store.forms if len(form(data)) == size), None)
            if form is None and file.if_exists == "append":
                raise Misconfigured(
                    f"{self.connection.name} changes a file in ascii mode", "Set transfer_mode: binary."
                )
            form = form or bytes
            return replace(file, temp=temp, size=len(form(data)), head=len(form(draft.content.head))), form(data)

    def upload_marker(self, file: Staged, block: int, announce: Callable[[TempFile], None]) -> Staged:
        draft = Draft(f"{file.path}{self.config.marker}", Content(b"", b""), 0, file.server)
        return replace(self.upload(draft, block, announce)[0], if_exists="overwrite")

    def place(self, file: Staged, data: bytes) -> Staged:
        """Raises Misconfigured if a file of that name does not allow this one."""
        with self.connection.use(file.server) as store:
            if file.if_exists == "fail" and store.exists(file.path):
                raise in_the_way(file.path)
            file, head = placed(store, file), data[: file.head]
            test = self.writer.head_test(head) if file.offset and self._matching != (file.path, head) else None
            if test and not test(store.part(file.path, 0, 2 * len(head))):
                raise Misconfigured(
                    f"{file.path} has other columns or another format than the rows that are to be appended",
                    "Move it away, so that a new file begins, or list the sink's `columns` as they were.",
                )
            self._matching = (file.path, head)
            return file

    def check_ending(self, file: Staged) -> None:
        """Raises Misconfigured if the first record would be joined to the file's last. Nobody may be appending."""
        if not (ending := self.writer.ending):
            return
        # A receiver may have taken it, and some servers hand no file out.
        with self.connection.use(file.server) as store, suppress(FileNotFoundError, PermissionError):
            size = store.size(file.path)
            if size and b"".join(store.read_from(file.path, max(0, size - len(ending)))) != ending:
                raise Misconfigured(
                    f"{file.path} ends in the middle of a record, so no rows can be appended",
                    "End its last record, or move it away, so that a new file begins.",
                )

    def check_is_new(self, file: Staged, data: bytes, appended: dict[str, Any] | None) -> None:
        """The checkpoint is in the state database, so only the file can show that this has gone back."""
        start = appended["size"] if appended and appended["path"] == file.path else file.head
        if start >= file.offset:
            return
        with self.connection.use(file.server) as store, suppress(FileNotFoundError, PermissionError):
            rows = data[file.head :][: file.offset - start]
            if rows and store.part(file.path, start, len(rows)) == rows:
                raise WrongTask(
                    f"{file.path} already has the next rows of the sink {self.name}, from byte {start:,} on: the "
                    "state database was lost, or restored from a backup",
                    f"Restore a newer one. Or begin a new task after the file's last row, as docs/guarantees.md "
                    f"describes. Or cut the file back with `truncate -s {start} {shlex.quote(file.path)}`, and resume.",
                )
