"""Finds the rows of a timestamp's dead letters as they are now, so that a replay overwrites nothing newer."""

from collections.abc import Sequence

import pyarrow as pa

from ismstream.model.columns import as_dicts, columns_of, make_table
from ismstream.model.table_changes import DELETE, info_of, operations_of, stacked
from ismstream.producers.privacy import Privacy
from ismstream.producers.sources.timestamp.reader import TimedRows
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter


class Replay:
    def __init__(self, source: TimedRows, letters: Sequence[DeadLetter]) -> None:
        """Reads the source once for each key."""
        self.kept: dict[int, str] = {}  # as in `Fetch`
        self._source = source
        self._now: dict[str, pa.Table] = {}  # by key: the source's row, or none
        self._last: dict[str, pa.Table] = {}  # by key: the last letter's row
        for letter in letters:
            change = row_of(letter)
            if info_of(change).key != source.info.key:
                self.kept[letter.id] = "it is from before the source's key changed"
                continue
            key = change.select(source.info.key)
            if (name := repr(as_dicts(key))) not in self._now:
                self._now[name] = source.find(key)
            self._last[name] = change
            # The target may have a newer version of a row that is gone, or be meant to keep it.
            if not self._now[name].num_rows and operations_of(change)[0] != DELETE:
                self.kept[letter.id] = "the source no longer has its row"

    def present(self) -> pa.Table:
        return stacked([self._source.blank(), *self._now.values()])

    def gone(self, privacy: Privacy) -> list[pa.Table]:
        """The letters' own rows for those that are deleted, in the columns that the source has now."""
        return [self._as_read(change, privacy) for name, change in self._last.items() if not self._now[name].num_rows]

    def _as_read(self, change: pa.Table, privacy: Privacy) -> pa.Table:
        own = {name: array for name, _, array in columns_of(change) if not privacy.hides(self._source.info, name)}
        return make_table(
            (name, type_, own.get(name, pa.nulls(1, blank.type)))
            for name, type_, blank in columns_of(self._source.blank())
        )
