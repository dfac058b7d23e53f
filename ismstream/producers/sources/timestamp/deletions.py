"""Finds the rows that an application has marked as deleted."""

import numpy as np
import pyarrow as pa

from ismstream.config.timestamp import TimestampSource
from ismstream.model.errors import BadRow
from ismstream.model.expressions import Evaluator
from ismstream.model.table_changes import Mask


class Deletions:
    def __init__(self, config: TimestampSource) -> None:
        self._has_private = bool(config.omit or config.mask)
        self._evaluator = Evaluator(config.timezone) if config.deleted else None
        self._condition = self._evaluator.parse("source.deleted", config.deleted or "") if self._evaluator else None

    def among(self, rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        try:
            if self._evaluator:
                found[np.asarray(self._evaluator.run(rows, self._condition, {})[0], np.int64)] = True
        except BadRow as error:
            cause = "it fails on a row" if self._has_private else error.cause  # which may quote a value
            raise BadRow(f"source.deleted: {cause}", "Correct the expression, or the row.") from None
        return found
