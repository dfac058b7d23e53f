"""The JSON API. Each endpoint is declared once, for the router and for the OpenAPI description."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ismstream.config.project import Project
from ismstream.config.values import Day
from ismstream.console.detail import Details, ServiceDetail
from ismstream.jobs.requests import JobRequests, JobStatus
from ismstream.model.errors import WrongCall
from ismstream.model.parameters import check_own_name, read_pairs
from ismstream.operations.control import Change, Operator, StillPausing
from ismstream.operations.dead_letters import DeadLetters, ShownLetter
from ismstream.operations.effects import Effect
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.state.audit import AuditEntry
from ismstream.state.jobs import Request
from ismstream.state.records import ResendMode
from ismstream.state.store import State
from ismstream.worker.context import Context

Handler = TypeVar("Handler", bound=Callable[..., Any])
_PATIENCE = 5  # for a pause to settle, before the answer says that it has not


class NotFound(WrongCall):
    """What the path names is not there."""


@dataclass(frozen=True)
class Call:
    context: Context
    details: Details
    caller: str
    name: str = ""  # of the service in the path
    id: str = ""  # of the job in the path

    @property
    def project(self) -> Project:
        return self.context.assignment.project

    @property
    def state(self) -> State:
        return self.context.state

    @property
    def service(self) -> str:
        if not self.project.has_topic_config(self.name):
            raise NotFound(f"there is no service {self.name}")
        return self.name

    @property
    def job(self) -> str:
        if not self.state.existing_tasks() or self.state.jobs.get(self.id) is None:
            raise NotFound(f"there is no job {self.id}")
        return self.id

    @property
    def operator(self) -> Operator:
        return Operator(self.project, self.state, self.service, self.caller, self.context.cluster)

    @property
    def requests(self) -> JobRequests:
        return JobRequests(self.project, self.state, self.caller)

    def letters(self, ids: list[int]) -> DeadLetters:
        self.project.service(self.service)
        if (task := self.state.existing_tasks().get(self.name)) is None:
            raise WrongCall(f"{self.name} has never run")
        return DeadLetters(self.project, self.state, task, (), ids)


class Arguments(BaseModel):
    """Of a GET in its query, and of a POST in its body."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


def _pairs(value: object) -> object:
    if isinstance(value, dict):
        return {check_own_name(name): str(one) if type(one) in (int, float) else one for name, one in value.items()}
    return read_pairs(filter(None, [value])) if isinstance(value, str) else value


Pairs = Annotated[
    dict[str, str], BeforeValidator(_pairs, json_schema_input_type=dict[str, str] | str), Field(default_factory=dict)
]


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


class Listing(Arguments):
    service: str | None = None
    limit: int = Field(default=100, ge=1, le=10_000)


class Limit(Arguments):
    limit: int = Field(default=100, ge=1, le=10_000)


class Chosen(Arguments):
    """Without `ids`, all of them."""

    ids: list[int] | None = Field(default=None, min_length=1)


class Replay(Chosen):
    from_source: bool = False


class NewJob(Arguments):
    id: str | None = None
    source_file: str | None = None
    target_file: str | None = None
    date: str | None = None
    parameters: Pairs
    pre_parameters: Pairs
    post_parameters: Pairs


class Retry(Arguments):
    accept_changes: bool = False


@dataclass(frozen=True)
class Done:
    message: str
    service: ServiceStatus


@dataclass(frozen=True)
class Endpoint:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Any]
    summary: str
    arguments: type[Arguments]
    result: Any


ENDPOINTS: list[Endpoint] = []


def _endpoint(method: Literal["GET", "POST"], path: str) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        hints = get_type_hints(handler)
        ENDPOINTS.append(
            Endpoint(method, f"/api{path}", handler, handler.__doc__ or "", hints["given"], hints["return"])
        )
        return handler

    return declare


_get, _post = partial(_endpoint, "GET"), partial(_endpoint, "POST")


def _done(call: Call, act: Callable[[], str]) -> Done:
    try:
        message = act()
    except StillPausing as error:
        message = str(error)
    return Done(message, next(one for one in project_status(call.project, call.state) if one.name == call.name))


@_get("/services")
def services(call: Call, given: Arguments) -> dict[Literal["services"], list[ServiceStatus]]:
    """All services, as `status --json` prints them."""
    return {"services": project_status(call.project, call.state)}


@_get("/services/{name}")
def service(call: Call, given: Arguments) -> ServiceDetail:
    """One service with the lag at each hop, its recent blocks and its transactions in doubt."""
    return call.details.of(call.service)


@_get("/services/{name}/preview")
def preview(call: Call, given: Preview) -> Effect:
    """How many rows a change would send again or skip."""
    if call.service not in call.state.existing_tasks():
        raise WrongCall(f"{call.name} has never run")
    return call.operator.preview(given.action, given.serial, given.date)


@_post("/services/{name}/start")
def start(call: Call, given: Arguments) -> Done:
    """Begin a new task after an abort."""
    return _done(call, call.operator.start)


@_post("/services/{name}/pause")
def pause(call: Call, given: Arguments) -> Done:
    """Stop between two blocks. If they have not settled in five seconds, the answer has `pausing`."""
    return _done(call, partial(call.operator.pause, _PATIENCE))


@_post("/services/{name}/resume")
def resume(call: Call, given: Arguments) -> Done:
    """Go on after a pause or an error."""
    return _done(call, call.operator.resume)


@_post("/services/{name}/abort")
def abort(call: Call, given: Arguments) -> Done:
    """Stop and forget the position."""
    return _done(call, partial(call.operator.change, "abort", _PATIENCE))


@_post("/services/{name}/reset")
def reset(call: Call, given: Arguments) -> Done:
    """Go back to serial 0 of today."""
    return _done(call, partial(call.operator.change, "reset", _PATIENCE))


@_post("/services/{name}/set-serial")
def set_serial(call: Call, given: Serial) -> Done:
    """While paused: go on with the first row above this serial."""
    return _done(call, partial(call.operator.change, "set-serial", _PATIENCE, given.serial))


@_post("/services/{name}/set-date")
def set_date(call: Call, given: Date) -> Done:
    """While paused: go on with this business date."""
    return _done(call, partial(call.operator.change, "set-date", _PATIENCE, day=given.date))


@_post("/services/{name}/resend")
def resend(call: Call, given: Resend) -> Done:
    """Send the blocks that are not applied yet again: from the topic, from the source, or accepting its changes."""
    return _done(call, partial(call.operator.resend, given.mode, given.refill))


@_post("/services/{name}/skip")
def skip(call: Call, given: Skip) -> Done:
    """Give a block up."""
    return _done(call, partial(call.operator.skip, given.block))


@_get("/services/{name}/dead-letters")
def dead_letters(call: Call, given: Limit) -> dict[Literal["dead_letters"], list[ShownLetter]]:
    """The dead letters that wait, the oldest first."""
    return {"dead_letters": list(islice(call.letters([]).shown(), given.limit))}


@_post("/services/{name}/dead-letters/replay")
def replay(call: Call, given: Replay) -> Done:
    """Send dead letters through the present mapping again."""
    count = call.letters(given.ids or []).replay(call.caller, from_source=given.from_source)
    return _done(call, lambda: f"Dead letters to be replayed: {count}")


@_post("/services/{name}/dead-letters/discard")
def discard(call: Call, given: Chosen) -> Done:
    """Give dead letters up."""
    letters = call.letters(given.ids or [])
    return _done(call, lambda: f"Dead letters discarded: {letters.discard(call.caller, letters.waiting())}")


@_post("/services/{name}/jobs")
def request_job(call: Call, given: NewJob) -> JobStatus:
    """Request a batch job. An id that is taken by the same request retries that job."""
    return call.requests.status(
        call.requests.request(call.service, given.id, Request(**given.model_dump(exclude={"id"})))
    )


@_get("/jobs")
def jobs(call: Call, given: Listing) -> dict[Literal["jobs"], list[JobStatus]]:
    """The batch jobs, the newest first."""
    return {"jobs": call.requests.newest([given.service] if given.service else None, given.limit)}


@_get("/jobs/{id}")
def job(call: Call, given: Arguments) -> JobStatus:
    """One job with its progress and its history."""
    return call.requests.status(call.job)


@_post("/jobs/{id}/retry")
def retry(call: Call, given: Retry) -> JobStatus:
    """Go on after the job's last committed block."""
    call.requests.retry(call.job, accept=given.accept_changes)
    return call.requests.status(call.id)


@_post("/jobs/{id}/cancel")
def cancel(call: Call, given: Arguments) -> JobStatus:
    """Stop a job."""
    call.requests.cancel(call.job)
    return call.requests.status(call.id)


@_get("/audit")
def audit(call: Call, given: Listing) -> dict[Literal["audit"], list[AuditEntry]]:
    """Who did what, the newest first."""
    has_tables = call.state.existing_tasks()
    return {
        "audit": call.state.audit.newest([given.service] if given.service else None, given.limit) if has_tables else []
    }
