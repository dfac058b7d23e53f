"""The columns that stand for the parts of a Kafka record beside its fields."""

# Of a record that is read. The first three always travel, and the others where an expression names them.
PARTITION, OFFSET, TOPIC, KEY, HEADERS, TIME = "#partition", "#offset", "#topic", "#key", "#headers", "#time"
UNREAD_VALUE = "#value"  # of a record that cannot be read
READ_PARTS = (PARTITION, OFFSET, TOPIC, KEY, HEADERS, TIME, UNREAD_VALUE)

# Of a record that is written. A sink's mapping computes them, and its target takes them off again.
OUT = "#out."
OUT_KEY, OUT_VALUE, OUT_PARTITION, OUT_TIME = (OUT + name for name in ("key", "value", "partition", "time"))
OUT_HEADER, OUT_TOPIC = OUT + "header.", OUT + "topic."  # before a header's name, and a placeholder's
