"""Plays the binary log from any stored offset."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ismstream.databases.log.positions import Limits
from ismstream.databases.mysql.log.charsets import Charsets
from ismstream.databases.mysql.log.dump import NotInLog
from ismstream.databases.mysql.log.server import BinaryLog, Place
from ismstream.databases.mysql.log.statements import Statement
from ismstream.databases.mysql.log.stream import Stream, Transaction
from ismstream.producers.sources.log.contract import Log, LogGap, Playback
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.mysql.ddl import named_in
from ismstream.producers.sources.log.mysql.decoding import Decoder
from ismstream.producers.sources.log.position import Offset


def _place(offset: Offset) -> Place:
    return Place(offset.lsn, offset.gtids, offset.change_lsn, offset.event)


class BinaryPlayback(Playback):
    def __init__(self, log: Log, binary: Callable[[], BinaryLog]) -> None:
        self._log = log
        self._binary = binary
        self._charsets = Charsets(lambda: binary().session)
        self._stream: Stream | None = None
        self._goes_on: object = None  # the draft for which the stream is at the right place

    @property
    def lsn(self) -> int:
        return self._stream.lsn if self._stream else 0

    def close(self) -> None:
        stream, self._stream, self.behind_since = self._stream, None, None
        if stream is not None:
            stream.close()

    def _at(self, draft: Draft) -> Stream:
        known = draft.known
        if self._stream is None or self._goes_on != (draft.serial, known):
            self.close()
            fold, selection = self._binary().folded, self._log.selection(known)
            names = {fold(table.place) for table in known.tables}

            def matters(statement: Statement) -> bool:
                may_add = statement.verb in ("create", "replace")
                is_new = may_add and any(selection.is_wanted(*name) for name in statement.tables if name[1])
                return is_new or bool(named_in(statement, known.tables, fold))

            timeline = self._binary().timeline if draft.offset.gtids is not None else known.timeline
            self._stream = Stream(
                self._binary, timeline, _place(draft.offset), lambda name: fold(name) in names, matters
            )
        return self._stream

    def play(self, draft: Draft, limits: Limits, patience: float, upto: int) -> None:
        self._binary().confirm(draft.known.timeline)
        try:
            batch = (stream := self._at(draft)).read(limits, patience, upto)
        except NotInLog as error:
            raise self._log.diverged(draft.known, draft.offset, error.cause) from None
        self._decode(draft, batch)
        lsn, gtids, part, event = stream.place
        splits = draft.offset.splits + bool(part and not draft.offset.change_lsn)
        draft.offset = replace(draft.offset, lsn=lsn, gtids=gtids, change_lsn=part, event=event, splits=splits)
        if batch:
            self.behind_since = batch[-1].begin.committed_at / 1e6 if stream.is_behind else None

    def play_to(self, draft: Draft, end: Offset) -> None:
        """With GTIDs, also on a server that has taken the place of the one that it was read from."""
        try:
            if end.gtids is None and self._binary().timeline != draft.known.timeline:
                raise NotInLog("it is another server")
            self._decode(draft, self._at(draft).read_to(_place(end)))
        except NotInLog as error:
            self.close()
            raise LogGap(error.cause) from None
        if self._binary().timeline != draft.known.timeline:
            self.close()  # The stream has kept the other server's LSN, which may be beyond every snapshot here.

    def _decode(self, draft: Draft, batch: Sequence[Transaction]) -> None:
        before, self._goes_on = draft.serial, None
        if batch and self._stream:
            Decoder(draft, self._log.selection(draft.known), self._binary(), self._charsets).add(batch)
            if size := sum(transaction.size for transaction in batch):
                self._stream.row_bytes = size / max(1, draft.serial - before)
        self._goes_on = (draft.serial, draft.known)
