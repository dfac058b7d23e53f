"""Counts a log's changes by table, for `status`. A kill of the producer costs the counts of its last seconds."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from ismstream.model.table_changes import DELETE, info_of, operations_of
from ismstream.state.records import LogReport, TableCount


class TableCounts:
    def __init__(self, earlier: LogReport | None) -> None:
        self._counts = {one.table: one for one in earlier.counts} if earlier else {}
        self._blocks: deque[tuple[int, Counter[str]]] = deque(maxlen=10_000)  # that a sink may lack

    def add(self, block: int, tables: Mapping[str, pa.Table]) -> None:
        own = {label: rows for label, rows in tables.items() if not info_of(rows).cascade}
        rows = Counter({label: int((operations_of(changes) <= DELETE).sum()) for label, changes in own.items()})
        for label, count in rows.items():
            before = self._counts[label].rows if label in self._counts else 0
            self._counts[label] = TableCount(label, before + count, 0, int(time.time()))
        self._blocks.append((block, rows))

    def now(self, applied: int) -> list[TableCount]:
        while self._blocks and self._blocks[0][0] <= applied:
            self._blocks.popleft()
        under_way = sum((rows for _, rows in self._blocks), Counter[str]())
        return [replace(one, under_way=under_way[label]) for label, one in sorted(self._counts.items())]
