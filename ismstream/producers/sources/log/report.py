"""Measures a log source for `status`."""

import time
from collections import Counter

from ismstream.producers.sources.log.contract import Log
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.state.records import LogReport, TableLoad


def measure(log: Log, known: Known, offset: Offset) -> LogReport:
    (held, margin), estimates = log.held(known), Counter[int]()
    by_partition = log.estimates(known) if known.loads else {}
    for load in known.loads:
        estimates[load.table] += by_partition.get(load.partition, 0)
    loading = [
        TableLoad(known.info(known.by_oid[oid]).label, offset.loaded * (at == 0), estimate or None)
        for at, (oid, estimate) in enumerate(estimates.items())
    ]
    unread = log.bytes_after(max(offset.lsn, log.playback.lsn)) if offset.lsn else 0
    read_until, kept = log.playback.behind_since or (None if unread else time.time()), log.retention()
    return LogReport(
        slot=known.slot,
        held_bytes=held,
        margin_bytes=margin,
        unread_bytes=unread,
        behind_since=log.playback.behind_since,
        tables=len(known.tables),
        loading=loading,
        split_transactions=offset.splits,
        expires_at=int(read_until + kept) // 60 * 60 if read_until and kept else None,
    )
