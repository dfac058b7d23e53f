"""The columns by which a mirror without a key finds an old row."""

from collections.abc import Sequence
from functools import cache

from ismstream.config.log import TableKeys
from ismstream.model.errors import Misconfigured
from ismstream.model.expressions import CLOCK_WORDS, Evaluator
from ismstream.model.record_parts import READ_PARTS
from ismstream.model.table_changes import ABOUT

_OF_CHANGE = {*ABOUT, *READ_PARTS}


@cache
def _depends_on(expression: str) -> tuple[bool, bool]:
    """Whether on the change or its moment, and whether on the row."""
    evaluator = Evaluator(None)
    try:
        names = {name.casefold() for name in evaluator.parse("", expression).names}
    except Misconfigured:  # It is a column's name, which need not be SQL.
        return expression in _OF_CHANGE, expression not in _OF_CHANGE
    return bool(names & _OF_CHANGE) or evaluator.is_volatile(expression), bool(names - _OF_CHANGE - CLOCK_WORDS)


def matched_columns(sink: str, config: TableKeys, names: Sequence[str]) -> list[str]:
    """All but those that had another value when the row was written."""
    uses = {name: _depends_on(text) for name, text in (config.columns or {}).items()}
    volatile = [name for name in names if name in uses and uses[name][0]]
    if unfit := [name for name in volatile if uses[name][1] or len(volatile) == len(names)]:
        raise Misconfigured(
            f"the sink {sink} cannot find a row that has changed, since its {unfit[0]} is another each time",
            "Give the sink a `key`, or keep the row's values in columns of their own.",
        )
    return [name for name in names if name not in volatile]
