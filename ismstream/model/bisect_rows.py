"""Finds the bad rows among many, since an error seldom says which row it means."""

from collections.abc import Callable, Iterator

from ismstream.model.errors import BadRow


def failing_rows(count: int, attempt: Callable[[int, int], object]) -> Iterator[tuple[int, BadRow]]:
    """Attempt all rows, then the halves of any run that fails, first rows first. Yields those that fail alone."""
    runs = [(0, count)] if count else []
    while runs:
        start, stop = runs.pop()
        try:
            attempt(start, stop)
        except BadRow as error:
            if stop - start == 1:
                yield start, error
            else:
                middle = (start + stop) // 2
                runs += [(middle, stop), (start, middle)]
