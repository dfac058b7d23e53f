"""Makes and drops a task's publication and slot, and checks that the log still holds all after its position."""

from collections.abc import Iterator
from contextlib import suppress

from ismstream.databases.postgresql.log.connection import ReplicationConnection, show_lsn
from ismstream.databases.postgresql.log.slot import OLDEST, Slot
from ismstream.databases.postgresql.log.tables import version_of
from ismstream.model.errors import IsmError, Misconfigured, Superseded
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.postgresql.publication import Publication


def obstacles(publication: Publication, *, is_new: bool) -> list[Misconfigured]:
    slot = publication.slot
    state = slot.state()
    found = list(slot.obstacles(slots_needed=1 + (state is None)))
    if version_of(slot.session) < OLDEST:
        return found
    if state and not state.is_ours:
        found.append(Misconfigured(f"the slot {slot.name} is for another database or plug-in", "Set source.slot."))
    try:
        has_publication = slot.has_publication()
    except Misconfigured as error:
        return [*found, error]
    if not (has_publication or slot.may_publish()):
        cause = f"there is no publication {slot.publication}, and the system's user may not make one"
        found.append(Misconfigured(cause, "Have an administrator run what `ismstream ddl` prints."))
    if is_new and state and not has_publication:
        cause = f"the slot {slot.name} is there without its publication, so it may be another program's"
        found.append(Misconfigured(cause, f"Set source.slot, or run: select pg_drop_replication_slot('{slot.name}');"))
    return [*found, *publication.selection.obstacles(publication.tables(), is_new=is_new)]


class SlotMaker:
    """The publication comes first, since the slot cannot be read from a time without it."""

    def __init__(self, publication: Publication) -> None:
        slot = publication.slot
        if not slot.has_publication():
            slot.session.execute(slot.publication_creation())
        publication.publish(publication.tables())
        self.tables = publication.tables()
        self._connection: ReplicationConnection | None = None if slot.state() else slot.create()

    def start(self, slot: Slot, patience: float) -> int | None:
        """Where the slot begins. None while transactions that were open before it still are."""
        if self._connection is not None:
            if self._connection.answer(patience) is None:
                return None
            self._connection.close()
            self._connection = None
        if (state := slot.state()) is None:
            raise Superseded(f"the slot {slot.name} has gone while it was being made")
        return state.confirmed

    def close(self) -> None:
        if self._connection is not None:
            with suppress(IsmError):
                self._connection.cancel()
            self._connection.close()


def gap_in(slot: Slot, lsn: int) -> str | None:
    """Why the changes after a position can no longer be had. The server would go on from elsewhere in silence."""
    if (state := slot.state()) is None or not state.is_ours:
        return f"the slot {slot.name} is gone"
    if state.is_lost:
        return f"the server has invalidated the slot {slot.name}"
    if state.confirmed is None or state.confirmed > lsn:
        return (
            f"the slot {slot.name} begins at {show_lsn(state.confirmed or lsn)}: it was made anew, or read by another"
        )
    return None if slot.has_publication() else f"the publication {slot.publication} is gone"


def drop_made(known: Known, slot: Slot) -> Iterator[str]:
    """The slot and the publication, as far as ismstream has made them."""
    if (state := slot.state()) and state.is_ours and "slot" in known.made:
        slot.drop()
        yield f"dropped the slot {slot.name} in {known.system}"
    elif state:
        yield f"kept the slot {slot.name}, which it had not made. It holds WAL until an administrator drops it"
    if "publication" in known.made:
        slot.drop_publication()
        yield f"dropped the publication {slot.publication} in {known.system}"
    else:
        statement = f"drop publication {slot.session.quote(slot.publication)};"
        yield f"kept the publication, which it had not made. To drop it, run: {statement}"
