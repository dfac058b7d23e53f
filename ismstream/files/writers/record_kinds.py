"""Several kinds of record in one file, from rows that join a master and its details."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import RecordKind, ancestors
from ismstream.databases.values.fit import Rejection
from ismstream.databases.values.text import joined
from ismstream.files.streams import framed, frames
from ismstream.files.writers.cells import NUMBER, added, cells, column_named, total
from ismstream.files.writers.text import FieldWriter
from ismstream.files.writers.writer import Content, Encoded, FileWriter, Pieces, Sums
from ismstream.model.block import pack, unpack
from ismstream.model.columns import KIND, ColumnType, make_table, match_name, positions_of, shown
from ismstream.model.parameters import Parameters


def _own_columns(kind: RecordKind) -> list[str]:
    return kind.columns[len(kind.inherit) :]


class KindsWriter(FileWriter):
    """Encodes each row as a record of every kind that it has. Only the whole file shows which masters repeat."""

    def __init__(self, whole: FieldWriter) -> None:
        """`whole` has the format, and writes the header and the trailer."""
        super().__init__(layout := whole.layout, whole.zone, ascii_mode=whole.ascii_mode)
        self._whole = whole
        self._kinds = layout.records or {}
        alone = {"records": None, "header": None, "trailer": None}
        self._writers = {
            name: type(whole)(
                layout.model_copy(update=alone | {"fields": kind.fields}), self.zone, ascii_mode=self.ascii_mode
            )
            for name, kind in self._kinds.items()
        }

    def _rows_of(self, rows: pa.Table, kind: str) -> pa.Table:
        names = {
            name: match_name(f"{kind}.{name}", rows.column_names) or name for name in _own_columns(self._kinds[kind])
        }
        return make_table((name, *column_named(rows, column)) for name, column in names.items())

    def _has(self, rows: pa.Table, own: pa.Table, kind: str) -> pa.Array:
        """After an outer join, a master without details has NULL in all of their columns."""
        if KIND in rows.column_names:
            return pc.equal(rows[KIND].combine_chunks(), kind).fill_null(False)
        above = {name.casefold() for other in ancestors(self._kinds, kind) for name in self._kinds[other].columns}
        telling = [
            name
            for name in own.column_names
            if name.casefold() not in above or match_name(f"{kind}.{name}", rows.column_names)
        ]
        return reduce(pc.or_, (own[name].combine_chunks().is_valid() for name in telling or own.column_names))

    def encode(self, rows: pa.Table) -> Encoded:
        columns, rejected, has = dict[str, pa.Array](), dict[int, Rejection](), dict[str, pa.Array]()
        for name, kind in self._kinds.items():
            own = self._rows_of(rows, name)
            encoded, has[name] = self._writers[name].encode(own), self._has(rows, own, name)
            refused, columns[name] = encoded.rejected, pc.if_else(has[name], encoded.records["record"], None)
            for field in (field for field in self.layout.totals if field.sum and field.record in (None, name)):
                if match_name(str(field.sum), own.column_names):
                    reasons: dict[int, str] = {}
                    amounts = cells(NUMBER, *column_named(own, str(field.sum)), self.zone, reasons)
                    columns[f"{name} {field.total_name}"] = amounts
                    refused = {row: Rejection(field.sum, why) for row, why in reasons.items()} | refused
            rejected = {row: why for row, why in refused.items() if has[name][row].as_py()} | rejected
            if kind.parent and KIND not in rows.column_names:
                for row in positions_of(pc.and_not(has[name], has[kind.parent])):
                    rejected.setdefault(row, Rejection(None, f"it has a {name} and no {kind.parent}"))
        for row in positions_of(pc.invert(reduce(pc.or_, has.values()))):
            why = f"its kind is {shown(rows[KIND][row].as_py())}" if KIND in rows.column_names else "all is NULL in it"
            rejected.setdefault(row, Rejection(None, f"it makes no record of {', '.join(has)}, since {why}"))
        return Encoded(pa.table(columns | {KIND: pa.repeat(KIND in rows.column_names, rows.num_rows)}), rejected)

    def _records(self, pieces: Iterator[pa.Table], totals: dict[str, Decimal]) -> Iterator[bytes]:
        """Leaves out a master that the row before has too. Adds to the totals, with all records under no name."""
        masters, last = {kind.parent for kind in self._kinds.values()}, dict[str, pa.Array]()
        for piece in (piece for piece in pieces if piece.num_rows):
            written, parts = dict[str, pa.Array](), []
            for name, kind in self._kinds.items():
                records = piece[name].combine_chunks()
                written[name] = records.is_valid()
                if name in masters:
                    before = pa.concat_arrays([last.get(name, pa.nulls(1, pa.binary())), records[:-1]])
                    is_new = pc.or_(pc.not_equal(records, before).fill_null(True), piece[KIND].combine_chunks())
                    is_new = pc.or_(is_new, written[kind.parent]) if kind.parent else is_new
                    written[name], last[name] = pc.and_(written[name], is_new), records[-1:]
                parts.append(pc.if_else(written[name], records, b""))
                for key in ("", f"{name}.#"):
                    totals[key] += written[name].true_count
                for column in (column for column in piece.column_names if column.startswith(f"{name} ")):
                    amounts, key = piece[column].combine_chunks().filter(written[name]), column.partition(" ")[2]
                    totals[key] = added(totals[key], total(ColumnType("text"), amounts, self.zone))
            yield bytes(joined(pc.binary_join_element_wise(*parts, b""), "").as_py())

    def _file(self, pieces: Callable[[], Iterator[pa.Table]], parameters: Parameters) -> Iterator[bytes]:
        def counted(totals: Sums) -> Parameters:
            return {**parameters, "DATA_COUNT": int(totals[""])}

        first, totals = defaultdict[str, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
        for _ in self._records(pieces(), first) if self.layout.has_totals_first else ():
            pass
        yield self._whole.header(counted(first), first)
        for data in self._records(pieces(), totals):
            yield self._whole.packed(b"", data).body
        yield self._whole.trailer(counted(totals), totals)

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return Content(b"", b"".join(self._file(lambda: iter([records]), parameters)))

    @property
    def is_rewritten(self) -> bool:
        return True

    def piece(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return Content(b"", framed(pack([records])))

    def whole(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        chunks = self._file(lambda: (unpack(frame)[0] for frame in frames(pieces())), parameters)
        return self._whole.never_empty(chunks)


def without_master(kinds: Mapping[str, RecordKind], of_records: Iterable[str], kept: Container[int]) -> dict[int, str]:
    """Why each kept detail whose master is left out cannot be written: it would follow another master."""
    has_last, found = dict[str | None, bool](), {}
    for position, name in enumerate(of_records):
        parent = kinds[name].parent if name in kinds else None
        if position in kept and not has_last.get(parent, True):
            found[position] = f"its {parent} is left out"
        has_last[name] = position in kept and position not in found
    return found
