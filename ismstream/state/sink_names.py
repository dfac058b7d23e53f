"""Tells a sink that was renamed from one that is new, and moves what is stored under its name."""

from collections.abc import Mapping

from sqlalchemy import Connection, select, update

from ismstream.model.errors import WrongTask
from ismstream.state.tables import ledger, letters, outbox


def former_names(known: Mapping[str, str | None], now: Mapping[str, str]) -> dict[str, str]:
    """Both have each sink's destination. Raises WrongTask where a guess could lose or repeat rows."""
    new, gone = [sink for sink in now if sink not in known], [sink for sink in known if sink not in now]
    moved = {sink for sink in now if known.get(sink) not in (None, now[sink])}
    for sink in (*new, *sorted(moved)):
        for other in (other for other in known if other != sink and known[other] == now[sink]):
            if other in moved or (other in gone and sink in moved):
                raise _unclear(f"the sink {sink} writes where {other} did ({now[sink]}), and a name is used again")
    formers = {}
    for sink in new:
        same = [other for other in gone if known[other] == now[sink]]
        if len(same) == 1 == [now[one] for one in new].count(now[sink]):
            formers[sink] = same[0]
    new, gone = [sink for sink in new if sink not in formers], [sink for sink in gone if sink not in formers.values()]
    if len(new) == len(gone) == 1:
        return formers | {new[0]: gone[0]}
    if new and gone:
        raise _unclear(f"the sinks {', '.join(gone)} are gone and {', '.join(new)} are new, which may be renames")
    return formers


def _unclear(cause: str) -> WrongTask:
    return WrongTask(
        cause, "Put the sinks back as they were. Then change one at a time, and let the service run after each."
    )


def rename_sink(connection: Connection, task: str, former: str, sink: str) -> None:
    connection.execute(update(letters).where(letters.c.task == task, letters.c.sink == former).values(sink=sink))
    for key, names in ((letters.c.id, letters.c.sinks), (ledger.c.number, ledger.c.replay_for)):
        own = key.table.c.task == task
        for number, sinks in connection.execute(select(key, names).where(own, names.is_not(None))).all():
            renamed = [sink if name == former else name for name in sinks]
            connection.execute(update(key.table).where(own, key == number).values({names: renamed}))
    for row in connection.execute(select(outbox).filter_by(task=task)).all():
        outputs = {sink if name == former else name: output for name, output in row.job["outputs"].items()}
        entry = update(outbox).filter_by(task=task, block=row.block, lane=row.lane)
        connection.execute(entry.values(job={**row.job, "outputs": outputs}))
