"""A batch job's file sink: each block is appended to a hidden work file, which the job publishes at its end.

Where the store cannot append, each block is a part of the work file under a name of its own.
"""

from typing import Any

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.files.connection import StoreConnection
from ismstream.model.errors import Superseded
from ismstream.model.hashing import short_hash
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.file.sink import Draft, FileSink, Rendered
from ismstream.state.jobs import Jobs, file_step


class JobFileSink(FileSink):
    def __init__(self, project: Project, service: str, name: str, connection: StoreConnection, jobs: Jobs) -> None:
        super().__init__(project, service, name, connection)
        self._batch = project.batch(service)
        self._jobs = jobs
        self._source: tuple[int, str | None] | None = None
        self._aim: dict[str, Any] = {}

    def render(self, delivery: Delivery) -> Rendered:
        entry = delivery.entry
        if delivery.block is None:
            return Rendered(delivery, self)
        if self._source != (entry.period, entry.table):
            if (aim := self._jobs.step(entry.period, file_step(self.name, entry.table))) is None:
                raise Superseded("its job has begun again", block=entry.number)
            self._aim = aim
            layout = self._batch.target_format(self.name, self._aim["name"])
            self.writer = self.writer_of(layout, self._aim.get("work_key"))
            if_exists = "overwrite" if self._aim.get("in_parts") else "append"
            self.config = self.config.model_copy(update={"if_exists": if_exists, "marker": None})
            self._source = (entry.period, entry.table)
        rendered = super().render(delivery)
        # Even without rows, a source's first block gives the file its header.
        if rendered.draft is None and not entry.after and (rows := delivery.routed.rows(self.name)[:0]).num_columns:
            return Rendered(delivery, self, draft=self.draft(delivery, rows, self.writer.encode(rows).records))
        return rendered

    def draft(self, delivery: Delivery, rows: pa.Table, records: pa.Table) -> Draft:
        content = self.writer.piece(rows, records, self._aim["parameters"])
        sums = {f"sum {name}": f"{value:f}" for name, value in self.writer.sums(rows).items()}
        is_named = self.writer.layout.groups["fields"] or self.writer.layout.type == "jsonl"
        columns = "" if is_named else short_hash([name.casefold() for name in rows.column_names])
        path, about = self._aim["temp"], {**sums, "columns": columns}
        if self._aim.get("in_parts"):
            head = content.head if self.writer.head_test(content.head) else b""  # which an append would compare
            about |= {"part_of": path, "columns": short_hash(columns, head.hex())}
            path = f"{path.removesuffix('.tmp')}-{delivery.number}.tmp"
        return Draft(path, content, rows.num_rows, self._aim["server"], about)
