"""The keys and values of the records that rows, or one table's changes, become."""

from collections.abc import Sequence

import pyarrow as pa

from ismstream.config.log import TableKeys
from ismstream.config.sink import Sink
from ismstream.files.records import Register, as_avro, as_json, fit_records
from ismstream.model.change_rows import as_rows
from ismstream.model.record_parts import OUT_KEY, OUT_VALUE
from ismstream.model.table_changes import DELETE, info_of, operations_of
from ismstream.sinks.topic.debezium import debezium_records
from ismstream.sinks.topic.record_parts import Pair, as_bytes, without_parts

Registers = tuple[Register | None, Register | None]  # of keys and of values
Encoded = tuple[list[list[Pair]], dict[int, object]]  # each row's records, and why some cannot be written


def _pairs(
    config: Sink, keys: pa.Table, rows: pa.Table, registers: Registers, deletes: Sequence[bool]
) -> tuple[list[Pair], dict[int, object]]:
    if config.is_raw:
        own = as_bytes(rows[OUT_KEY]) if OUT_KEY in rows.column_names else [None] * rows.num_rows
        return list(zip(own, as_bytes(rows[OUT_VALUE]), strict=True)), {}
    avro = config.format.type == "avro"
    (keys, bad_keys), (values, rejected) = (fit_records(one, avro=avro) for one in (keys, without_parts(rows)))
    encode = as_avro if avro else as_json
    pairs = zip(encode(keys, "Key", registers[0]), encode(values, "Value", registers[1]), strict=True)
    return list(pairs), {**{row: why for row, why in rejected.items() if not (deletes and deletes[row])}, **bad_keys}


def row_records(config: Sink, keys: pa.Table, rows: pa.Table, deletes: Sequence[bool], registers: Registers) -> Encoded:
    """A delete is a tombstone."""
    pairs, rejected = _pairs(config, keys, rows, registers, deletes)
    return [[(key, None if deleted else value)] for (key, value), deleted in zip(pairs, deletes, strict=True)], rejected


def change_records(service: str, topic: str, config: TableKeys, changes: pa.Table, registers: Registers) -> Encoded:
    """A delete is followed by a tombstone for its key."""
    if config.format.type == "debezium":
        schemas = config.format.schemas
        own = registers if schemas is None else (None, None)
        found, refused = debezium_records(service, topic, without_parts(changes), own, schemas=schemas is not False)
        return found, dict(refused)
    key, rows = info_of(changes).key, as_rows(changes)
    pairs, rejected = _pairs(config, rows.select(key or ["_serial"]), rows, registers, ())
    deletes = (operations_of(changes) == DELETE) & bool(key)
    return [
        [pair, *[(pair[0], None)] * deleted] for pair, deleted in zip(pairs, deletes.tolist(), strict=True)
    ], rejected
