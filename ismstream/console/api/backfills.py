"""`verify`, `backfill` and repairs. The last two are planned by one call, and started by another."""

import logging
import threading
from typing import Annotated

from pydantic import BeforeValidator, Field

from ismstream.console.api.endpoints import Arguments, Call, Done, done, post
from ismstream.model.errors import IsmError, WrongCall
from ismstream.operations.backfill.requests import BackfillRequests, Planned
from ismstream.operations.verify.verifier import verify
from ismstream.state.audit import AuditEvent

log = logging.getLogger("ismstream")


Names = Annotated[
    list[str],
    BeforeValidator(lambda given: [one.strip() for one in given.split(",")] if isinstance(given, str) else given),
    Field(default_factory=list),
]


class RepairPlan(Arguments):
    sinks: Names
    tables: Names
    rate: int | None = Field(default=None, ge=1, le=10**9)


class BackfillPlan(RepairPlan):
    where: str | None = None


class Start(Arguments):
    plan: str


def _requests(call: Call) -> BackfillRequests:
    return BackfillRequests(call.project, call.state, call.service, call.caller)


@post("/services/{name}/backfill/plan")
def plan_backfill(call: Call, given: BackfillPlan) -> Planned:
    """Count what a backfill would read and delete. It answers when that is done."""
    return _requests(call).plan(given.sinks, given.tables, given.where, given.rate)


@post("/services/{name}/repair/plan")
def plan_repair(call: Call, given: RepairPlan) -> Planned:
    """Compare the targets with the source, and count what a repair would change. It answers when that is done."""
    return _requests(call).plan_repair(given.sinks, given.tables, given.rate)


@post("/services/{name}/backfill")
def start_backfill(call: Call, given: Start) -> Done:
    """Start the backfill or the repair that was planned last. The service's `backfill` shows its progress."""
    return done(call, lambda: f"The {_requests(call).start(given.plan).kind} has begun")


@post("/services/{name}/backfill/cancel")
def cancel_backfill(call: Call, given: Arguments) -> Done:
    """End the backfill or the repair that is under way."""
    return done(call, _requests(call).cancel)


@post("/services/{name}/verify")
def start_verify(call: Call, given: Arguments) -> Done:
    """Begin to compare the targets with the source. Each sink's `verified` has the result."""
    project, name, running = call.project, call.task.service, call.details.verifying
    if not project.services[name].can_backfill:
        raise WrongCall(f"{name} follows no serial, timestamp or log, so it cannot be verified")

    def run() -> None:
        try:
            for sink in project.services[name].sinks:
                try:
                    list(verify(project, name, [sink], 0))
                except IsmError as error:
                    log.warning("%s: the verify of %s has failed: %s", name, sink, error)
        finally:
            del running[name]

    if running.setdefault(name, thread := threading.Thread(target=run, daemon=True)) is not thread:
        return done(call, lambda: f"{name} is being verified already")
    thread.start()
    call.state.audit.record(AuditEvent(call.caller, name, "verify"))
    return done(call, lambda: f"{name} is being verified")
