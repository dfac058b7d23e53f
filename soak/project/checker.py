"""Compares what an application has committed with what each sink has. It imports nothing of the product."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

DELETED = 2**31 - 1  # as a row's last version


@dataclass
class Stream:
    changes: list  # each an id, a version and an amount
    rows: dict  # the version and the amount that each id has now

    @classmethod
    def of_rows(cls, rows):
        return cls([(id_, *rest) for id_, rest in rows.items()], rows)


def _out_of_order(values_in_groups):
    groups = defaultdict(list)
    for group, value in values_in_groups:
        groups[group].append(value)
    return [
        (group, later) for group, values in groups.items() for earlier, later in pairwise(values) if later < earlier
    ]


def _repeated(found):
    return [one for one, count in Counter(found).items() for _ in range(count - 1)]


def of_rows(source, found, order_of=None):
    """`found` is a mirror, or a copy of rows that never change. Without `order_of`, any order will do."""
    wanted = {(id_, *rest) for id_, rest in source.rows.items()}
    return {
        "lost": sorted(wanted - set(found)),
        "repeated": _repeated(found),
        "invented": sorted(set(found) - wanted),
        "out of order": _out_of_order((order_of(row[0]), row[0]) for row in found) if order_of else [],
    }


def of_history(source, found, *, has_every_change):
    """`found` has each change with its operation. A row that is `read` again is no repeat, and must not be older."""
    changes = [change for change, operation in found if operation != "read"]
    had, last = {change for change, _ in found}, {id_: rest for (id_, *rest), _ in found}
    lost = {(id_, *rest) for id_, rest in source.rows.items() if last.get(id_) != rest}
    if has_every_change:  # The first load has taken in those before it.
        first = {id_: (version, operation) for (id_, version, _), operation in reversed(found)}
        loaded = {id_: version for id_, (version, operation) in first.items() if operation == "read"}
        lost |= {one for one in set(source.changes) - set(changes) if one[1] > loaded.get(one[0], -1)}
    return {
        "lost": sorted(lost, key=str),
        "repeated": _repeated(changes),
        "invented": sorted(had - set(source.changes), key=str),
        "out of order": _out_of_order(change[:2] for change, _ in found),
    }


def faults_in(application, source, sink, found):
    """By their kind."""
    if application.has_changes and sink.keeps_history:
        faults = of_history(source, found, has_every_change=application.has_every_change)
    else:
        faults = of_rows(source, [row for row, _ in found], application.order_of if sink.is_ordered else None)
    return {kind: rows for kind, rows in faults.items() if rows}
