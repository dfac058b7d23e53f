"""What `ismstream check` says about a timestamp source."""

from ismstream.config.timestamp import TimestampSource
from ismstream.model.clock import Clock
from ismstream.model.columns import as_dicts, shown
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.producers.sources.timestamp.looking import look_at, window_of
from ismstream.producers.sources.timestamp.reader import TimedRows
from ismstream.producers.sources.timestamp.scans import SECOND, Look


def without_time(source: TimedRows) -> Misconfigured | None:
    for key in as_dicts(source.one_without_time()):
        row = ", ".join(f"{name} {shown(value)}" for name, value in key.items())
        return Misconfigured(
            f"the row of {source.info.label} with {row} has no time in {source.stamps[0].name}, so it is not delivered",
            "Give all such rows the present time, or list a second column, as in timestamp: [updated_at, created_at].",
        )
    return None


def in_the_future(source: TimedRows, look: Look) -> str | None:
    if look.latest is None or (hours := (look.latest - look.wall) / SECOND / 3600) < 0.1:
        return None
    remedy = "" if source.has_zone else ". Name its zone in source.timezone"
    return f"{source.stamps[0].name} seems up to {hours:,.1f} h ahead, and such rows are read at every poll{remedy}"


def check_timestamp(source: TimedRows, config: TimestampSource, clock: Clock) -> Notes:
    session, name, window = source.session, source.stamps[0].name, window_of(source, config)
    if error := without_time(source):
        yield "error", str(error)
    if reason := session.hides_transactions():
        missed = f"a row that commits more than {window:g} s after its time is missed (source.window)"
        yield "warning", f"late commits: timed, because {reason}; {missed}"
    else:
        outside = f"a time from the application may be up to {window:g} s older than its transaction (source.window)"
        yield "ok", f"late commits: exact, by the server's open transactions; {outside}"
    soft = "only those that source.deleted finds" if config.deleted else "none"
    yield "warning", f"a DELETE leaves no row to read, so of the deletions it sees {soft}"
    if warning := in_the_future(source, look_at(source, config, clock)):
        yield "warning", warning
    elif not (source.has_zone or config.timezone):
        yield (
            "warning",
            f"{name} has no zone. Name it in source.timezone, or rows can be missed when its clocks go back",
        )
    table = None if source.time.type.is_loose or source.stamps[1:] else source.table
    if table and not any(index.columns[:1] == (name,) for index in session.indexes(table)):
        index, columns = session.quote(f"{table.bare_name}_{name}"[:60]), session.names([name, *source.info.key])
        statement = f"create index {index} on {table.sql} ({columns});"
        yield "warning", f"each poll and each block scans the whole table. Run: {statement}"
