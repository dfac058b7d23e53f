"""A batch job's file sink: each block is appended to a hidden work file, which the job publishes at its end."""

from typing import Any

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.files.connection import StoreConnection
from ismstream.model.hashing import short_hash
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.file.sink import Draft, FileSink, Rendered
from ismstream.state.jobs import Jobs, file_step


class JobFileSink(FileSink):
    def __init__(self, project: Project, service: str, name: str, connection: StoreConnection, jobs: Jobs) -> None:
        super().__init__(project, service, name, connection)
        self.config = self.config.model_copy(update={"if_exists": "append"})
        self._batch = project.batch(service)
        self._jobs = jobs
        self._source: tuple[int, str | None] | None = None
        self._aim: dict[str, Any] = {}

    def render(self, delivery: Delivery) -> Rendered:
        entry = delivery.entry
        if delivery.block is None:
            return Rendered(delivery, self)
        if self._source != (entry.period, entry.table):
            self._aim = self._jobs.step(entry.period, file_step(self.name, entry.table))
            self.writer = self.writer_of(self._batch.target_format(self.name, self._aim["name"]))
            self._source = (entry.period, entry.table)
        rendered = super().render(delivery)
        # Even without rows, a source's first block gives the file its header.
        if rendered.draft is None and not entry.after and (rows := delivery.routed.rows(self.name)[:0]).num_columns:
            return Rendered(delivery, self, draft=self.draft(delivery, rows, self.writer.encode(rows).records))
        return rendered

    def draft(self, delivery: Delivery, rows: pa.Table, records: pa.Table) -> Draft:
        content = self.writer.piece(rows, records, self._aim["parameters"])
        sums = {f"sum {name}": f"{value:f}" for name, value in self.writer.sums(rows).items()}
        is_named = self.writer.layout.fields or self.writer.layout.type == "jsonl"
        columns = "" if is_named else short_hash([name.casefold() for name in rows.column_names])
        return Draft(self._aim["temp"], content, rows.num_rows, self._aim["server"], {**sums, "columns": columns})
