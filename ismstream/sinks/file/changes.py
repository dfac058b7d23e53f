"""A sink that writes a log's changes: a file for each table that a block has."""

from ismstream.config.log import LogSink
from ismstream.config.project import Project
from ismstream.files.connection import StoreConnection
from ismstream.model.change_rows import as_rows, with_plain_keys
from ismstream.model.routed_changes import RoutedChanges
from ismstream.model.table_changes import TableInfo, info_of
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.file.sink import FileSink, Rendered


class ChangeFileSink(FileSink):
    def __init__(self, project: Project, service: str, name: str, connection: StoreConnection) -> None:
        super().__init__(project, service, name, connection)
        self._tables: dict[str, FileSink] = {}

    def sink_of(self, info: TableInfo) -> FileSink:
        if info.label not in self._tables:
            assert isinstance(self.config, LogSink)
            self._tables[info.label] = sink = FileSink(self._project, self._service_name, self.name, self.connection)
            sink.config = self.config.for_table(info)
            sink.of_table = {"TABLE_NAME": info.name, "SCHEMA_NAME": info.schema, "SRC_TABLE_NAME": info.label}
        return self._tables[info.label]

    def render_all(self, delivery: Delivery) -> list[Rendered]:
        if not isinstance(routed := delivery.routed, RoutedChanges):
            return []
        return [
            self.sink_of(info_of(changes)).render_rows(
                delivery, as_rows(changes), routed.positions_of(changes).tolist()
            )
            for changes in map(with_plain_keys, routed.changes(self.name))
            if changes.num_rows
        ]
