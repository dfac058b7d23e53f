"""The condition by which a read in the order of several columns goes on after its last row."""

from collections.abc import Sequence
from typing import NamedTuple

from ismstream.databases.schema import Query


class Term(NamedTuple):
    column: str  # as it is sorted
    placeholder: str  # SQL with one parameter
    value: object


def beyond(terms: Sequence[Term]) -> Query:
    """Spelled out, since several databases lack a comparison of rows, and MySQL uses no index for one."""
    (column, placeholder, value), *others = terms
    if not others:
        return Query(f"{column} > {placeholder}", [value])
    rest = beyond(others)
    return Query(
        f"{column} >= {placeholder} and ({column} > {placeholder} or ({rest.sql}))", [value, value, *rest.parameters]
    )
