"""One table's changes in a batch, before they have serials."""

from dataclasses import dataclass, replace

import pyarrow as pa

from ismstream.model.table_changes import OLD, UPDATE, Columns, Mask, Numbers, TableInfo


@dataclass(frozen=True)
class RowChanges:
    info: TableInfo
    values: Columns  # of all row images
    operations: Numbers
    new: Numbers  # each change's image after it, and before it. Only an update has two.
    old: Numbers
    places: Numbers  # in the batch: an event's number, and below 32 bits the order in it

    def images(self, name: str) -> pa.Array:
        return next(array for own, _, array in self.values if own == name)

    def kept(self, mask: Mask) -> "RowChanges":
        return replace(
            self, operations=self.operations[mask], new=self.new[mask], old=self.old[mask], places=self.places[mask]
        )

    def columns(self) -> Columns:
        has_updates = bool((self.operations == UPDATE).any())
        if not has_updates and len(self.new) == len(self.values[0][2]):
            return self.values
        sides = [("", pa.array(self.new)), *[(OLD, pa.array(self.old))] * has_updates]
        return [(side + name, type_, array.take(at)) for side, at in sides for name, type_, array in self.values]
