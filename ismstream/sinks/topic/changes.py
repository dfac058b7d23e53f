"""One table's changes from a log as the records of its topic."""

import pyarrow as pa

from ismstream.config.log import TableKeys
from ismstream.files.records import Register, as_avro, as_json, fit_records
from ismstream.model.change_rows import as_rows
from ismstream.model.table_changes import DELETE, info_of, operations_of
from ismstream.sinks.topic.debezium import Record, debezium_records


def change_records(
    service: str, topic: str, config: TableKeys, changes: pa.Table, registers: tuple[Register | None, Register | None]
) -> tuple[list[list[Record]], dict[int, object]]:
    """Each change's records, and why some cannot be written. A delete is followed by a tombstone for its key."""
    if config.format.type == "debezium":
        schemas = config.format.schemas
        own = registers if schemas is None else (None, None)
        found, refused = debezium_records(service, topic, changes, own, schemas=schemas is not False)
        return found, dict(refused)
    avro, key, operations = config.format.type == "avro", info_of(changes).key, operations_of(changes)
    rows = as_rows(changes)
    (keys, bad_keys), (values, rejected) = (
        fit_records(one, avro=avro) for one in (rows.select(key or ["_serial"]), rows)
    )
    encode = as_avro if avro else as_json
    pairs = zip(encode(keys, "Key", registers[0]), encode(values, "Value", registers[1]), operations, strict=True)
    records: list[list[Record]] = [
        [(own, value), *[(own, None)] * bool(key and operation == DELETE)] for own, value, operation in pairs
    ]
    return records, {**rejected, **bad_keys}
