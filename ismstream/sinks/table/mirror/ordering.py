"""Writes cascades and the changes of the tables that they reach with the outcome of the source's order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.model.table_changes import Mask, Numbers
from ismstream.sinks.table.load import Load


@dataclass(frozen=True)
class Member:
    """A load whose rows are the places of its changes."""

    load: Load
    is_cascade: bool
    is_free: Mask  # for each row: a cascade that may wait, or a change that one may wait behind


def _rounds(members: Sequence[Member], owners: list[int], is_free: list[bool]) -> Iterator[slice]:
    """Within a round, the tables' changes may all come before the cascades."""
    start, is_waiting, must_end = 0, False, False
    for at, (owner, free) in enumerate(zip(owners, is_free, strict=True)):
        if must_end or (is_waiting and not free):
            yield slice(start, at)
            start, is_waiting = at, False
        is_waiting |= members[owner].is_cascade
        must_end = members[owner].is_cascade and not free
    yield slice(start, len(owners))


def in_source_order(members: Sequence[Member]) -> Load:
    """As one load, so that a bad row is found as in any other. The tables come before the cascades in `members`."""
    loads = [member.load for member in members]
    positions = np.concatenate([load.positions for load in loads])
    is_tied, order = any(load.ties != "none" for load in loads), np.argsort(positions)
    rows = {
        "owner": np.repeat(np.arange(len(loads)), [len(load.positions) for load in loads]),
        "change": np.concatenate([np.asarray(load.rows["change"]) for load in loads]),
        "is_free": np.concatenate([member.is_free for member in members]),
    }

    def write(session: Session, some: pa.Table, _: object) -> None:
        owners: Numbers = np.asarray(some["owner"])
        changes, listed = np.asarray(some["change"]), owners.tolist()
        for part in _rounds(members, listed, some["is_free"].to_pylist()):
            places = sorted(range(part.start, part.stop), key=None if is_tied else listed.__getitem__)
            for owner, run in groupby(places, listed.__getitem__):
                loads[owner].write(session, pa.table({"change": changes[list(run)]}), ())

    def confirm(session: Session) -> None:
        for load in loads:
            load.confirm(session)

    return Load(
        loads[0].sink,
        " or ".join(dict.fromkeys(member.load.place for member in members if not member.is_cascade)),
        pa.table({name: values[order] for name, values in rows.items()}),
        ["upsert"] * len(order),
        positions[order].tolist(),
        write,
        ties="code" if is_tied else "none",
        confirm=confirm,
        as_replica=any(load.as_replica for load in loads),
    )
