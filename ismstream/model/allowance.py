"""How many of a block's rows may become dead letters."""

from collections import Counter

SHARE_ROWS = 100  # A share of bad rows is taken over at least this many rows.


class Allowance:
    """Counts the bad rows of one block. Without arguments it allows any number.

    The share holds for each `window` of rows, so that a large block hides no run of bad ones.
    """

    def __init__(self, share: float = 1.0, rows: int = 0, window: int = 0) -> None:
        self.spent = 0  # on the small blocks before this one
        self._share = share
        self._rows = rows
        self._window = max(1, window)
        self._taken: Counter[int] = Counter()

    def take(self, position: int) -> bool:
        """Count the bad row at a position. False if it is one too many."""
        start = position - position % self._window
        self._taken[start] += 1
        allowed = int(self._share * max(min(self._window, self._rows - start), SHARE_ROWS) + 1e-9)
        return self._share >= 1 or self._taken[start] + self.spent <= allowed
