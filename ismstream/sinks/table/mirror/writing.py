"""Writes one table's changes with the outcome of the source's order: as their net effect, or one run after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.databases.writer import Destination, MissingRow, Writer
from ismstream.model.columns import Operation
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.table_changes import (
    DELETE,
    TRUNCATE,
    UPDATE,
    Mask,
    Numbers,
    chosen,
    info_of,
    key_changes,
    old_rows,
    operations_of,
    own_names,
    stacked,
    unchanged_in,
)

Fit = Callable[[pa.Table], tuple[pa.Table, Mapping[int, object]]]
MakeWriter = Callable[[Session, Destination, pa.Table], Writer]

_SAVEPOINT = "ismstream_net"
_WORTH_A_LOAD = 200  # rows, from which COPY or LOAD DATA is worth the savepoint that it needs


class _Fitted:
    """Some columns of some of the changes, in the target's types."""

    def __init__(self, rows: pa.Table, mask: Mask, fit: Fit, rejected: dict[int, object]) -> None:
        self._index, places = np.cumsum(mask) - 1, np.flatnonzero(mask)
        if len(places):
            self._rows, refused = fit(chosen(rows, places))
            rejected |= {int(places[row]): why for row, why in refused.items()}

    def at(self, changes: Numbers) -> pa.Table:
        return chosen(self._rows, self._index[changes])


class ChangeWriter:
    """It is made outside the transaction. Each change is known by its place in `changes`."""

    def __init__(
        self, changes: pa.Table, destination: Destination, fit: Fit, writer: MakeWriter, matched: Sequence[str]
    ) -> None:
        """An old row is found by the columns `matched`."""
        self.rejected: dict[int, object] = {}
        self._info, self._destination, self._writer = info_of(changes), destination, writer
        self._operations = operations = operations_of(changes)
        names, key = own_names(changes), self._info.key
        self._has_new = operations < DELETE
        self._has_old = (operations == DELETE) | (key_changes(changes, operations) if key else operations == UPDATE)
        self._keys = (old_rows(changes, key), changes.select(key))
        self._old = _Fitted(old_rows(changes, matched or names), self._has_old, fit, self.rejected)
        # Updates that leave different large values alone are different statements. Form 0 has every column.
        unchanged = unchanged_in(changes)
        flags = np.column_stack([np.zeros(len(operations), np.bool_), *unchanged.values()])
        forms = np.unique(np.vstack([flags[:1] & False, flags]), axis=0, return_inverse=True) if unchanged else None
        self._forms = forms[1].ravel()[1:] if forms else np.zeros(len(operations), np.int64)
        self._new = []
        for form, lacks in enumerate(forms[0] if forms else flags[:1]):
            left_out = {name for name, is_lacking in zip(unchanged, lacks[1:], strict=True) if is_lacking}
            rows = changes.select([name for name in names if name not in left_out])
            self._new.append(_Fitted(rows, self._has_new & (self._forms == form), fit, self.rejected))

    def write(self, session: Session, changes: Numbers, *, is_tied: bool) -> None:
        """`is_tied` says that triggers or foreign keys act, and so must see every change."""
        if is_tied:
            self._in_order(session, changes, is_tied=True)
            return
        if len(truncations := np.flatnonzero(self._operations[changes] == TRUNCATE)):
            self._empty(session)
            changes = changes[truncations[-1] + 1 :]
        if not self._info.key:  # Equal rows cannot be told apart, so all may come before any goes.
            self._apply(session, "insert", changes[self._has_new[changes]])
            self._remove(session, changes[self._has_old[changes]])
        elif (self._has_old[changes] & (self._forms[changes] > 0)).any():  # A large value moves with its row.
            self._in_order(session, changes, is_tied=False)
        elif len(changes):
            self._as_net_effect(session, changes)

    def _as_net_effect(self, session: Session, changes: Numbers) -> None:
        """Only each key's last state is written. Where a unique index or an existing row refuses that, all are."""
        gone, new, written, partial = self._net_effect(changes)
        if len(new) < _WORTH_A_LOAD:
            new, written = new[:0], np.union1d(new, written)
        may_be_refused = len(new) or sum(index.restricts for index in self._destination.indexes) > 1
        if may_be_refused:
            session.savepoint(_SAVEPOINT)
        try:
            self._remove(session, gone)
            self._apply(session, "upsert", written)
            self._apply(session, "insert", new)
            self._in_order(session, partial, is_tied=False)
        except BadRow:
            if not may_be_refused:
                raise
            session.rollback_to(_SAVEPOINT)
            self._in_order(session, changes, is_tied=False)
        if may_be_refused:
            session.release(_SAVEPOINT)

    def _net_effect(self, changes: Numbers) -> tuple[Numbers, Numbers, Numbers, Numbers]:
        """The changes that last delete a key, add one and write one; and the later updates of some columns."""
        if (self._operations[changes] < UPDATE).all():  # No key can come twice.
            return changes[:0], changes, changes[:0], changes[:0]
        old, new = changes[self._has_old[changes]], changes[self._has_new[changes]]
        keys = stacked([chosen(self._keys[0], old), chosen(self._keys[1], new)])
        ids, events = _numbered(keys), np.concatenate([2 * old, 2 * new + 1])
        is_partial = np.concatenate([np.zeros(len(old), np.bool_), self._forms[new] > 0])
        first, last = np.full(ids.max() + 1, events.max()), np.full(ids.max() + 1, -1)
        np.minimum.at(first, ids, events)
        np.maximum.at(last, ids[~is_partial], events[~is_partial])
        was_absent = (first % 2 == 1) & ((self._operations[first // 2] < UPDATE) | self._has_old[first // 2])
        is_written = (last >= 0) & (last % 2 == 1)
        kinds = ((last >= 0) & ~is_written, is_written & was_absent, is_written & ~was_absent)
        gone, added, written = (np.sort(last[kind]) // 2 for kind in kinds)
        return gone, added, written, events[is_partial & (events > last[ids])] // 2

    def _in_order(self, session: Session, changes: Numbers, *, is_tied: bool) -> None:
        is_move = self._has_old[changes] & self._has_new[changes]
        kinds = np.where(self._has_new[changes], self._forms[changes], -self._operations[changes])
        starts = np.flatnonzero((kinds[1:] != kinds[:-1]) | is_move[1:] | is_move[:-1]) + 1
        for start, stop in pairwise([0, *starts.tolist(), len(changes)] if len(changes) else []):
            run, form = changes[start:stop], int(kinds[start])
            if form == -TRUNCATE:
                self._empty(session)
            elif form == -DELETE:
                self._remove(session, run)
            else:
                if is_move[start] and self._info.key and (is_tied or form):
                    keys = [rows.at(run).select(self._destination.key) for rows in (self._old, self._new[form])]
                    self._writer(session, self._destination, stacked(keys)).change_key()
                elif is_move[start]:
                    self._remove(session, run)
                self._apply(session, "update" if form else "upsert" if self._info.key else "insert", run, form)

    def _apply(self, session: Session, operation: Operation, changes: Numbers, form: int = 0) -> None:
        if len(changes):
            try:
                self._writer(session, self._destination, self._new[form].at(changes)).write([operation] * len(changes))
            except MissingRow as error:
                raise BadRow(
                    f"{error.cause}, and it cannot be inserted, since the log has left out one of its large values. "
                    f"REPLICA IDENTITY FULL on {self._info.label} would have given it"
                ) from None

    def _remove(self, session: Session, changes: Numbers) -> None:
        if not len(changes):
            return
        # No unique index can refuse a deletion, so none calls for one statement a row.
        own = [index for index in self._destination.indexes if self._destination.is_key(index)]
        writer = self._writer(session, replace(self._destination, indexes=own), self._old.at(changes))
        writer.write(["delete"] * len(changes)) if self._info.key else writer.delete_equal()

    def _empty(self, session: Session) -> None:
        """TRUNCATE would end a MySQL transaction, and show an empty table to PostgreSQL's earlier snapshots."""
        try:
            session.execute(f"delete from {self._destination.table.sql}")
        except BadRow as error:
            raise Misconfigured(f"{self._destination.table.name} cannot be emptied: {error.cause}") from None


def _numbered(keys: pa.Table) -> Numbers:
    """A small number for each row, which is the same for equal rows."""
    ids = np.zeros(keys.num_rows, np.int64)
    for at, column in enumerate(keys.columns):
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        ids = ids * len(encoded.dictionary) + np.asarray(encoded.indices)
        ids = np.unique(ids, return_inverse=True)[1] if at else ids
    return ids
