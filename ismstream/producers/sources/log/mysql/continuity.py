"""Whether the server behind the address still has all of its log after a position."""

from contextlib import closing, suppress

from ismstream.databases.mysql.log.dump import Dump, NotInLog
from ismstream.databases.mysql.log.events import Begin, End, Parser
from ismstream.databases.mysql.log.server import FILE_SHIFT, FIRST_EVENT, BinaryLog, Place, lsn_of
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.producers.sources.log.contract import LogGap
from ismstream.producers.sources.log.position import Known, Offset


def gap_in(log: BinaryLog, known: Known, offset: Offset) -> str | None:
    """Raises LogGap for one that the server's further writes would hide."""
    is_same, by_gtids = log.timeline == known.timeline, offset.gtids is not None and log.has_gtids
    lacks_some = by_gtids and not log.executed().includes(log.gtids(offset.gtids or ""))
    if not is_same and not by_gtids:
        return "it is another server now, and without GTIDs no position holds there"
    if not is_same and lacks_some:
        if log.session.is_replica():
            raise Unavailable(f"{known.system} is now a replica that has not yet applied all that was delivered")
        return "it is another server now, which lacks transactions that were delivered"
    if is_same and (lacks_some or log.end().lsn < offset.lsn or not _has_event(log, offset.event)):
        raise LogGap("its log has gone back, as after a restore")
    try:
        with closing(Dump(log, None, Place(offset.lsn, offset.gtids))) as dump:
            next(filter(None, dump.events()))
    except NotInLog as error:
        return error.cause
    return None


def _has_event(log: BinaryLog, event: list[int] | None) -> bool:
    """A restored server has another transaction, or a part of one, where the last was read."""
    if not event or event[0] >> FILE_SHIFT < min(log.files().values()) >> FILE_SHIFT:
        return True
    with suppress(NotInLog), closing(Dump(log, None, Place(event[0]))) as dump:
        for part in filter(None, Parser(dump, lambda _: False)):
            if not (isinstance(part, End) and part.lsn <= event[0]):
                return isinstance(part, Begin) and [part.lsn, part.checksum] == event[:2]
    return False


def transaction_at(log: BinaryLog, start: str) -> Place:
    """Where the transaction begins that another reader's FILE:POSITION is in, or is the start of."""
    file, _, offset = start.rpartition(":")
    if (end := log.files().get(file)) is None or (wanted := lsn_of(file, offset)) > end:
        remedy = "Correct source.start_after, or remove it to load all tables."
        raise Misconfigured(f"the log of {log.session.server.name} does not have {start}", remedy)
    lsn, gtids, gtid = lsn_of(file, FIRST_EVENT), log.gtids_before(file) if log.has_gtids else None, None
    with closing(Dump(log, None, Place(lsn))) as dump:
        for part in Parser(dump, lambda _: False):
            if isinstance(part, Begin):
                gtid = part.gtid
            elif isinstance(part, End) and part.lsn <= wanted:
                if gtids is not None and gtid:
                    gtids.add(gtid)
                lsn, gtid = max(lsn, part.lsn), None
            if isinstance(part, End) and part.lsn >= wanted:
                break
    return Place(lsn, None if gtids is None else str(gtids))
