"""A plan while it is being made. Its keys go to the state database at once, since there may be millions."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.table_changes import stacked
from ismstream.operations.verify.table import Progress
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.statement import StatementSink
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.backfills import Part
from ismstream.state.records import Task
from ismstream.state.store import State

_CHUNK_KEYS = 10_000


@dataclass
class Planning:
    project: Project
    state: State
    databases: Databases
    task: Task
    id: str
    progress: Progress
    where: str | None = None
    parts: list[Part] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    deleted: int = 0  # rows that would go from the targets
    left_out: set[str] = field(default_factory=set)  # sinks that do not get all that they lack
    reasons: list[str] = field(default_factory=list)  # for that
    _chunks: int = 0

    def member(self, sink: str) -> TableSink | StatementSink | MirrorSink | None:
        """None for a file or a topic."""
        targets = TableTarget.for_sinks(TargetContext(self.project, self.task.service, self.databases), [sink])
        return targets[0].members[sink] if targets else None

    def leave_out(self, sink: str, line: str) -> None:
        self.left_out.add(sink)
        self.reasons.append(line)
        self.lines.append(line)

    def store_keys(self, pieces: Iterable[pa.Table]) -> tuple[list[int], int]:
        """Returns the first and the last chunk, and how many keys they have."""
        first, count, waiting = self._chunks, 0, list[pa.Table]()

        def flush() -> None:
            self.state.backfills.put_keys(self.task.id, self.id, self._chunks, stacked(waiting))
            self._chunks += 1
            waiting.clear()

        for keys in pieces:
            for start in range(0, keys.num_rows, _CHUNK_KEYS):
                waiting.append(keys[start : start + _CHUNK_KEYS])
                if sum(map(len, waiting)) >= _CHUNK_KEYS:
                    flush()
            count += keys.num_rows
        if waiting:
            flush()
        return [first, self._chunks - 1], count
