"""Reads by a key of several columns: after the last row, or the rows with given keys."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from ismstream.databases.schema import Query, Relation
from ismstream.databases.session import Session
from ismstream.model.columns import columns_of
from ismstream.model.table_changes import stacked

_PARAMETERS = 1000  # in one statement, which is Oracle's limit for a list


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


def with_keys(session: Session, relation: Relation, keys: pa.Table) -> pa.Table:
    """`keys` has at least one row, and the relation's names and types."""
    columns, found = [relation.named(name, "key") for name in keys.column_names], []
    names, marks = [session.quote(one.name) for one in columns], [session.bound(one, compared=True) for one in columns]
    values = list(zip(*(session.values(type_, array) for _, type_, array in columns_of(keys)), strict=True))
    equal, step = f"({' and '.join(map('{} = {}'.format, names, marks))})", _PARAMETERS // len(columns)
    for some in (values[start : start + step] for start in range(0, len(values), step)):
        test = " or ".join([equal] * len(some)) if names[1:] else f"{names[0]} in ({', '.join(marks * len(some))})"
        parameters = (value for key in some for value in key)
        found.append(session.read(relation, f"where {test}", *parameters, limit=None, budget=2**31)[0])
    return stacked(found)
