"""Plays the log from any stored offset, and tells the slot what it may forget."""

from collections.abc import Callable
from dataclasses import replace

from ismstream.databases.log.positions import Limits
from ismstream.databases.postgresql.log.pgoutput import Batch
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.postgresql.log.stream import EPOCH, Place, Stream
from ismstream.databases.session import Session
from ismstream.model.errors import Superseded
from ismstream.model.table_changes import info_of
from ismstream.producers.sources.log.contract import LogGap, Playback
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.position import Offset
from ismstream.producers.sources.log.postgresql.decoding import Decoder
from ismstream.producers.sources.log.postgresql.setup import gap_in


class SlotPlayback(Playback):
    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session
        self._stream: Stream | None = None
        self._serial = 0  # of the last change that the stream has given
        self._confirmed = 0

    @property
    def lsn(self) -> int:
        return self._stream.place.lsn if self._stream else 0

    def confirm(self, lsn: int) -> None:
        self._confirmed = max(self._confirmed, lsn)
        if self._stream is not None:
            self._stream.confirmed = self._confirmed

    def close(self) -> None:
        stream, self._stream, self.behind_since = self._stream, None, None
        if stream is not None:
            stream.close()

    def _at(self, draft: Draft) -> Stream:
        place, known = Place(draft.offset.lsn, draft.offset.change_lsn), draft.known
        if self._stream is None or self._serial != draft.serial:
            self.close()
            slot, last = Slot(self._session(), known.slot, known.publication), draft.offset.last or [place.lsn]
            self._stream = Stream(slot.session.server, known.slot, known.publication, Place(min(last[0], place.lsn)))
            self._serial, state = draft.serial, slot.state()  # Now nobody else moves the slot.
            if gap := gap_in(slot, place.lsn):
                raise Superseded(gap)
            is_kept = state is not None and (state.confirmed or 0) <= last[0] < place.lsn and len(last) > 1
            if self._stream.pass_over(place, known.followed) != [last] * is_kept:
                self.close()
                raise LogGap("its log has other transactions now, as after a restore")
            self._stream.confirmed = self._confirmed
        if self._stream.place < place:  # With the same serial, none of these changes was delivered.
            self._stream.read_to(place)
        return self._stream

    def play(self, draft: Draft, limits: Limits, patience: float, upto: int) -> None:
        stream = self._at(draft)
        batch = stream.read(limits, patience, upto)
        self._decode(draft, batch)
        is_new_split = stream.place.change_lsn > 0 and not draft.offset.change_lsn
        splits = draft.offset.splits + is_new_split
        draft.offset = replace(draft.offset, lsn=stream.place.lsn, change_lsn=stream.place.change_lsn, splits=splits)
        if own := batch.transactions_on(draft.known.followed):
            draft.offset = replace(draft.offset, last=list(own[-1][1:]))
        if batch.transactions:
            self.behind_since = batch.transactions[-1].committed_at / 1e6 + EPOCH if stream.is_behind else None

    def play_to(self, draft: Draft, end: Offset) -> None:
        slot = Slot(self._session(), draft.known.slot, draft.known.publication)
        if gap := gap_in(slot, draft.offset.lsn):
            raise LogGap(gap)
        if gap := slot.timeline(draft.known.timeline, max(end.lsn, end.change_lsn))[1]:
            raise LogGap(gap)  # The stream would wait for WAL that this server never had.
        self._decode(draft, self._at(draft).read_to(Place(end.lsn, end.change_lsn)))

    def _decode(self, draft: Draft, batch: Batch) -> None:
        if len(batch):
            decoder = Decoder(draft.known, draft.offset, self._session)
            draft.tables = {info_of(table).label: table for table in decoder.changes(batch, draft.serial)}
            draft.is_of_log &= not decoder.has_asked_catalog  # It may give another answer next time.
            draft.known, draft.serial = decoder.known, draft.serial + sum(map(len, draft.tables.values()))
            self._serial = draft.serial
