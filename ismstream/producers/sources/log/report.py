"""Measures a log source for `status`."""

from collections import Counter

from ismstream.databases.postgresql.log.slot import Slot
from ismstream.producers.sources.log.playback import Playback
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.state.records import LogReport, TableLoad


def measure(slot: Slot, known: Known, offset: Offset, playback: Playback) -> LogReport:
    state, estimates = slot.state(), Counter[int]()
    by_partition = slot.estimates([load.partition for load in known.loads]) if known.loads else {}
    for load in known.loads:
        estimates[load.table] += by_partition.get(load.partition, 0)
    loading = [
        TableLoad(known.info(known.by_oid[oid]).label, offset.loaded * (at == 0), estimate or None)
        for at, (oid, estimate) in enumerate(estimates.items())
    ]
    return LogReport(
        slot=known.slot,
        held_bytes=state.held_bytes if state else None,
        margin_bytes=state.margin_bytes if state else None,
        unread_bytes=max(0, slot.flushed()[0] - max(offset.lsn, playback.lsn)) if offset.lsn else 0,
        behind_since=playback.behind_since,
        tables=len(known.tables),
        loading=loading,
        split_transactions=offset.splits,
    )
