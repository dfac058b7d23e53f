"""Writes a block of a serial source's backfill or repair, whose rows the table may have already."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.databases.values.canonical import key_texts
from ismstream.databases.writer import Destination
from ismstream.model.block import unpack_text
from ismstream.model.columns import Operation
from ismstream.model.errors import BadRow
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.table.load import Load
from ismstream.sinks.table.sink import TableSink

_SAVEPOINT = "ismstream_new"


def overwriting(sink: TableSink, delivery: Delivery) -> list[Load]:
    """A repair names keys. Their rows become the block's, so one that the block lacks is deleted."""
    assert delivery.block is not None and delivery.entry.backfill is not None
    keys = unpack_text(listed) if (listed := delivery.entry.backfill.get("keys")) else None
    rows = delivery.routed.rows(sink.name) if sink.name in delivery.routed.routes else pa.table({})
    if keys is None and not rows.num_rows:
        return []
    name = sink.table_name(delivery.period, delivery.block.table)
    destination = sink.prepare(name, rows) if rows.num_rows else None
    with sink.database.session() as session:
        destination = destination or sink.destination(session, session.table(name))
        table, key = destination.table, destination.key if keys is None else tuple(keys.column_names)
        destination = replace(destination, key=key, indexes=session.indexes(table), reacts=session.reacts(table))
    load, keys_with_rows = _load(sink, delivery, destination, rows, keys)
    if keys is None:
        return load
    stays = keys_with_rows if destination.key_is_unique else set()
    gone = keys.filter(pa.array([text not in stays for text in key_texts(keys, table)]))
    gone = sink.fitted(destination, gone, ["delete"] * len(gone))[0]

    def delete(session: Session) -> None:
        if gone.num_rows:
            sink.database.writer(session, destination, gone).write(["delete"] * len(gone))

    return [Load(sink.name, table.name, pa.table({}), (), (), lambda *_: None, ties="none", prepare=delete), *load]


def _load(
    sink: TableSink, delivery: Delivery, destination: Destination, rows: pa.Table, keys: pa.Table | None
) -> tuple[list[Load], set[tuple[str | None, ...]]]:
    """Also the keys that it has rows for."""
    if not rows.num_rows:
        return [], set()
    routed, config, table = delivery.routed, sink.config, destination.table
    operations, positions = routed.operations(sink.name, config.operation.name), routed.positions(sink.name)
    fitted, rejected = sink.fitted(destination, rows, operations)
    texts: list[tuple[str | None, ...]] = []
    if keys is not None:  # A serial's other rows may be out of date.
        texts, wanted = key_texts(fitted.select(keys.column_names), table), set(key_texts(keys, table))
        kept = [row for row, text in enumerate(texts) if text in wanted or row in rejected]
        rejected = {at: rejected[row] for at, row in enumerate(kept) if row in rejected}
        fitted = fitted.take(pa.array(kept, pa.int64()))
        operations, positions = [operations[row] for row in kept], [positions[row] for row in kept]
    delivery.reject(sink.name, table.name, rejected, positions)
    adds = bool(config.operation.possible & {"insert", "insert_ignore", "upsert"})
    replaced = {"insert", *["update"] * adds, *["insert_ignore", *["update_ignore"] * adds] * (keys is not None)}
    if destination.key_is_unique:
        operations = ["upsert" if one in replaced else one for one in operations]
    load = sink.load(destination, fitted, operations, positions)

    def write(session: Session, some: pa.Table, theirs: Sequence[Operation]) -> None:
        """Most often all are new, and then the fastest way will do."""
        session.savepoint(_SAVEPOINT)
        try:
            load.write(session, some, ["insert"] * len(theirs))
        except BadRow:
            session.rollback_to(_SAVEPOINT)
            load.write(session, some, theirs)
        session.release(_SAVEPOINT)

    is_plain = (
        keys is None and set(operations) == {"upsert"} and not (destination.reacts or destination.ignore_duplicates)
    )
    return [replace(load, write=write) if is_plain else load], set(texts)
