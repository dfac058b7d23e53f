"""A service's status, and task control."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ismstream.config.values import Day
from ismstream.console.api.endpoints import PATIENCE, Arguments, Call, Done, done, get, post
from ismstream.console.detail import ServiceDetail
from ismstream.model.columns import as_dicts
from ismstream.model.counted import counted
from ismstream.model.errors import WrongCall
from ismstream.operations.control import Change
from ismstream.operations.effects import Effect
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.producers.topic_copies import TopicCopies
from ismstream.state.records import ResendMode

_SHOWN_ROWS = 20


class Serial(Arguments):
    serial: int


class Date(Arguments):
    date: Day


class Preview(Arguments):
    action: Change
    serial: int | None = None
    date: Day | None = None


class Resend(Arguments):
    mode: ResendMode = "topic"
    refill: str | None = None


class Skip(Arguments):
    block: int
    only_stuck: bool = False


class Resume(Arguments):
    keeps_change: bool = False


@dataclass(frozen=True)
class StuckBlock:
    block: int
    text: str
    rows: list[dict[str, Any]]  # its first ones


@get("/services")
def services(call: Call, given: Arguments) -> dict[Literal["services"], list[ServiceStatus]]:
    """All services, as `status --json` prints them."""
    return {"services": project_status(call.project, call.state)}


@get("/services/{name}")
def service(call: Call, given: Arguments) -> ServiceDetail:
    """One service with the lag at each hop, its recent blocks and its transactions in doubt."""
    return call.details.of(call.service)


@get("/services/{name}/preview")
def preview(call: Call, given: Preview) -> Effect:
    """How many rows a change would send again or skip."""
    if call.service not in call.state.existing_tasks():
        raise WrongCall(f"{call.name} has never run")
    return call.operator.preview(given.action, given.serial, given.date)


@post("/services/{name}/start")
def start(call: Call, given: Arguments) -> Done:
    """Begin a new task after an abort."""
    return done(call, call.operator.start)


@post("/services/{name}/pause")
def pause(call: Call, given: Arguments) -> Done:
    """Stop between two blocks. If they have not settled in five seconds, the answer has `pausing`."""
    return done(call, partial(call.operator.pause, PATIENCE))


@post("/services/{name}/resume")
def resume(call: Call, given: Resume) -> Done:
    """Go on after a pause or an error. It drops an abort or a reset that waits, or with `keeps_change` is refused."""
    return done(call, partial(call.operator.resume, keeps_change=given.keeps_change))


@post("/services/{name}/adopt")
def adopt(call: Call, given: Arguments) -> Done:
    """Keep the position although the project has moved or its source looks like another, and resume."""
    return done(call, call.operator.adopt)


@post("/services/{name}/abort")
def abort(call: Call, given: Arguments) -> Done:
    """Stop and forget the position."""
    return done(call, partial(call.operator.change, "abort", PATIENCE))


@post("/services/{name}/reset")
def reset(call: Call, given: Arguments) -> Done:
    """Go back to serial 0 of today."""
    return done(call, partial(call.operator.change, "reset", PATIENCE))


@post("/services/{name}/set-serial")
def set_serial(call: Call, given: Serial) -> Done:
    """While paused: go on with the first row above this serial."""
    return done(call, partial(call.operator.change, "set-serial", PATIENCE, given.serial))


@post("/services/{name}/set-date")
def set_date(call: Call, given: Date) -> Done:
    """While paused: go on with this business date."""
    return done(call, partial(call.operator.change, "set-date", PATIENCE, day=given.date))


@post("/services/{name}/resend")
def resend(call: Call, given: Resend) -> Done:
    """Send the blocks that are not applied yet again: from the topic, from the source, or accepting its changes."""
    return done(call, partial(call.operator.resend, given.mode, given.refill))


@post("/services/{name}/skip")
def skip(call: Call, given: Skip) -> Done:
    """Give a block up. With `only_stuck`, only the one on which the service has stopped."""
    return done(call, partial(call.operator.skip, given.block, only_stuck=given.only_stuck))


@get("/services/{name}/stuck-block")
def stuck_block(call: Call, given: Arguments) -> StuckBlock:
    """The block on which the service has stopped, with its first rows."""
    task = call.task
    if (entry := call.state.ledger.get(task.id, task.stuck_block or 0)) is None:
        raise WrongCall(f"{call.name} is not stopped on a block")
    with closing(TopicCopies(call.context, task, entry)) as copies:
        block = copies.copy(entry, 0)
    tables = [] if block is None or not block.body else block.by_table().values() if block.tables else [block.rows()]
    rows = [row for table in tables for row in as_dicts(table[:_SHOWN_ROWS])][:_SHOWN_ROWS]
    text = f"Block {entry.number} has {counted(entry.row_count, 'row')}, {entry.serials}. They will never be delivered."
    more = f" The first {len(rows)} are shown." if rows else " Kafka no longer has them, so they cannot be shown."
    return StuckBlock(entry.number, text + more * (len(rows) < entry.row_count), rows)
