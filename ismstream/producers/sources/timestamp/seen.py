"""Hashes of the rows that were delivered lately, so that a scan can read them again without repeating them."""

import base64
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.values.canonical import canonical
from ismstream.databases.values.text import as_text
from ismstream.model.columns import columns_of
from ismstream.model.errors import Diverged
from ismstream.model.table_changes import Mask, Numbers
from ismstream.producers.source import LeaseHolder
from ismstream.state.records import Position

KEY, ROW, TIME = range(3)
_MOST_VERSIONS = 1000


def _hashes(rows: pa.Table) -> Numbers:
    """The same whether a column has come as text or parsed, which depends on the rows beside it."""
    texts = (
        as_text(array) if type_.arrow == pa.string() and not type_.is_loose else canonical(array, type_)
        for _, type_, array in columns_of(rows)
    )
    joined = pc.binary_join_element_wise(*texts, "\0\1", null_handling="replace", null_replacement="\0\2")
    digests = (blake2b(text, digest_size=8).digest() for text in joined.view(pa.binary()).to_pylist())
    return np.frombuffer(b"".join(digests), "<i8")


def entries_of(rows: pa.Table, key: Sequence[str], times: Numbers) -> Numbers:
    """For each row, its KEY, ROW and TIME."""
    return np.column_stack([_hashes(rows.select(key)), _hashes(rows), times])


class Seen:
    """Each block stores its own as a version in the task's history, before the position that names it."""

    def __init__(self, holder: LeaseHolder) -> None:
        self._holder = holder
        self._entries: Numbers = np.empty((0, 3), np.int64)  # by key
        self._keys = self._entries[:, KEY]
        self._versions = range(0)
        self._stored = 0  # entries in those

    def load(self, position: Position, versions: Sequence[int]) -> None:
        """`versions` are those that the position names."""
        history, task, wanted = self._holder.state.history, self._holder.task.id, range(*versions)
        if wanted.start != self._versions.start or wanted.stop < self._versions.stop:
            self._entries, self._versions, self._stored = self._entries[:0], range(wanted.start, wanted.start), 0
            self._holder.check(position)  # Another position may name earlier ones.
            history.prune(task, wanted.start)
        pieces = [history.get(task, version) for version in range(self._versions.stop, wanted.stop)]
        if None in pieces:
            self._holder.check(position)
            raise Diverged(
                "the state database lacks the hashes of the rows that were delivered last",
                "Restore it from a backup, or begin a new task as docs/guarantees.md describes.",
            )
        if pieces or not len(self._entries):
            new = [np.frombuffer(base64.b64decode(piece), "<i8").reshape(-1, 3) for piece in pieces]
            self._keep(self._with(new))
            self._versions, self._stored = wanted, self._stored + sum(map(len, new))

    def _keep(self, entries: Numbers) -> None:
        self._entries, self._keys = entries, np.ascontiguousarray(entries[:, KEY])

    def _with(self, later: Sequence[Numbers]) -> Numbers:
        """Of several for one key, the last counts."""
        entries = np.concatenate([self._entries, *later])
        entries = entries[np.argsort(entries[:, KEY], kind="stable")]
        return entries[np.append(entries[1:, KEY] != entries[:-1, KEY], True)] if len(entries) else entries

    def forget_before(self, time: int) -> None:
        self._keep(self._entries[self._entries[:, TIME] >= time])

    def has(self, entries: Numbers) -> Mask:
        if not len(self._entries):
            return np.zeros(len(entries), np.bool_)
        found = self._entries[np.minimum(np.searchsorted(self._keys, entries[:, KEY]), len(self._keys) - 1)]
        return np.asarray((found == entries).all(axis=1))

    def store(self, entries: Numbers) -> list[int]:
        """Returns the versions for the next position. They count here once `load` is given them."""
        holder, first, version = self._holder, self._versions.start, self._versions.stop
        if len(self._versions) >= _MOST_VERSIONS or self._stored > 2 * len(self._entries) + 10_000:
            entries, first = self._with([entries]), version
        content = base64.b64encode(entries.astype("<i8").tobytes()).decode()
        holder.state.history.put(holder.task.id, holder.owner, version, content)
        return [first, version + 1]
