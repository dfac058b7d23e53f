"""Makes a new task's publication and slot, and later checks that the log still holds all after its position."""

from contextlib import suppress
from dataclasses import replace

from ismstream.databases.postgresql.log.connection import ReplicationConnection, show_lsn
from ismstream.databases.postgresql.log.slot import OLDEST, Slot
from ismstream.databases.postgresql.log.tables import version_of
from ismstream.databases.session import Session
from ismstream.model.errors import Diverged, IsmError, Misconfigured, Superseded
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.selection import Selection, first_of, log_service, planned, refusals


def obstacles(context: SourceContext, known: Known, session: Session, *, is_new: bool) -> list[Misconfigured]:
    """All that keeps a service from following its tables. It changes nothing."""
    slot, selection = Slot(session, known.slot, known.publication), Selection(context.project, context.name, known)
    state = slot.state()
    found = list(slot.obstacles(slots_needed=1 + (state is None)))
    if version_of(session) < OLDEST:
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
    tables = selection.tables(session)
    if is_new and not tables:
        patterns = ", ".join(log_service(context.project, context.name).source.tables)
        found.append(Misconfigured(f"no table of {known.database} matches {patterns}", "Correct source.tables."))
    return [*found, *refusals(tables), *selection.collisions(tables)]


def plan(context: SourceContext, session: Session) -> Known:
    """What is to be made is noted first, so that `service remove` finds it after any crash."""
    known = planned(context.project, context.name, session)
    if error := first_of(obstacles(context, known, session, is_new=True)):
        raise error
    slot = Slot(session, known.slot, known.publication)
    made = ("slot",) * (slot.state() is None) + ("publication",) * (not slot.has_publication())
    return replace(known, timeline=slot.timeline()[0], made=made)


class SlotMaker:
    """The publication comes first, since the slot cannot be read from a time without it."""

    def __init__(self, context: SourceContext, known: Known, session: Session) -> None:
        slot, selection = Slot(session, known.slot, known.publication), Selection(context.project, context.name, known)
        if not slot.has_publication():
            session.execute(slot.publication_creation())
        selection.publish(slot, selection.tables(session))
        self.tables = selection.tables(session)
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


class LogGap(Exception):
    """The source has gone back. Its own further writes would hide that, so it is stored."""


def diverged(service: str, known: Known, lsn: int, gap: str) -> Diverged:
    return Diverged(
        f"{known.system} no longer has the changes after {show_lsn(lsn)}, because {gap}",
        f"To load all tables again, stop the run, empty the targets and run `ismstream service remove {service}`.",
    )


def check_continuity(service: str, known: Known, slot: Slot, lsn: int) -> Known:
    """Raises Diverged or LogGap if there is a gap. After a failover the result has the new timeline."""
    timeline, gap = slot.timeline(known.timeline, lsn)
    if gap and timeline == known.timeline:
        raise LogGap(gap)
    if gap := known.gap or gap or gap_in(slot, lsn):
        raise diverged(service, known, lsn, gap)
    return known if timeline == known.timeline else replace(known, timeline=timeline)
