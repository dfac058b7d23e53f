"""Keeps a service's publication to the tables that match and are safe to publish."""

from collections.abc import Sequence
from dataclasses import replace

from ismstream.databases.log.tables import LogTable, Partition
from ismstream.databases.postgresql.log.slot import Slot
from ismstream.databases.postgresql.log.tables import read_tables
from ismstream.databases.session import Session
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.selection import Selection


class Publication:
    def __init__(self, selection: Selection, known: Known, session: Session) -> None:
        self.selection = selection
        self.slot = Slot(session, known.slot, known.publication)
        self._known = known

    def matching(self) -> list[LogTable]:
        return read_tables(self.slot.session, self.slot.publication, self.selection.is_wanted)

    def tables(self) -> list[LogTable]:
        """All that match. A partition that this user cannot load or publish has that as its fault."""
        slot, tables = self.slot, self.matching()
        grants = slot.reading_grants([one for table in tables for one in table.partitions])

        def judged(partition: Partition) -> Partition:
            """With all that an administrator must do for it, so that one request will do."""
            faults = [partition.fault] if partition.fault else []
            if partition.fault and partition.membership and not slot.may_publish():
                cause = (
                    f"{partition.fault[0]}. While it is in {slot.publication}, the application's updates of it can fail"
                )
                faults = [(cause, partition.fault[1])]
            if partition.oid in grants:
                faults.append(("the system's user may not read it", grants[partition.oid]))
            if partition.membership is None and not slot.may_publish(partition):
                faults.append(("only an administrator can publish it", slot.publishing([partition.sql])))
            causes, statements = zip(*faults, strict=True) if faults else ((), ())
            return partition._replace(fault=(", and ".join(causes), " ".join(statements)) if faults else None)

        return [replace(table, partitions=tuple(map(judged, table.partitions))) for table in tables]

    def publish(self, tables: Sequence[LogTable]) -> bool:
        """Returns whether anything changed. A table without a replica identity is taken out before all else."""
        slot, partitions = self.slot, [one for table in tables for one in table.partitions]
        matching = {one.oid for one in partitions}
        sound = {one.oid for one in partitions if not one.fault}
        is_ours = "publication" in self._known.made
        gone = [sql for oid, sql in slot.published().items() if oid not in sound and (is_ours or oid in matching)]
        if drops := bool(gone) and slot.may_publish():
            slot.session.execute(slot.publishing(gone, "drop"))
        if new := [one.sql for one in partitions if not (one.fault or one.membership)]:
            slot.session.execute(slot.publishing(new))
        return drops or bool(new)
