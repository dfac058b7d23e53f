"""Takes a column's values out of a buffer of log messages, without a Python call for each."""

import numpy as np
import pyarrow as pa

from ismstream.model.table_changes import Mask, Numbers


def values_between(data: pa.Buffer, starts: Numbers, ends: Numbers, is_null: Mask, type_: pa.DataType) -> pa.Array:
    """Arrow sees the whole buffer as values and the gaps between them, and takes every other one."""
    bounds = np.column_stack([starts, ends]).astype(np.int32).ravel()
    both = pa.Array.from_buffers(type_, len(bounds) - 1, [None, pa.py_buffer(bounds), data])
    return both.take(pa.array(np.arange(0, len(bounds), 2), mask=is_null if is_null.any() else None))
