"""Each endpoint is declared once, for the router and for the OpenAPI description."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field

from ismstream.config.project import Project
from ismstream.console.detail import Details
from ismstream.console.wording import in_console_words
from ismstream.jobs.requests import JobRequests
from ismstream.model.errors import WrongCall
from ismstream.operations.control import Operator, StillPausing
from ismstream.operations.dead_letters import DeadLetters, Narrowing
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.worker.context import Context

Handler = TypeVar("Handler", bound=Callable[..., Any])
PATIENCE = 5  # for a pause to settle, before the answer says that it has not


class NotFound(WrongCall):
    """What the path names is not there."""


@dataclass(frozen=True)
class Call:
    context: Context
    details: Details
    caller: str
    is_console: bool = False  # Else a program calls.
    query: dict[str, str] = field(default_factory=dict)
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
    def task(self) -> Task:
        self.project.service(self.service)
        if (task := self.state.existing_tasks().get(self.name)) is None:
            raise WrongCall(f"{self.name} has never run")
        return task

    @property
    def operator(self) -> Operator:
        return Operator(self.project, self.state, self.service, self.caller, self.context.cluster)

    @property
    def requests(self) -> JobRequests:
        return JobRequests(self.project, self.state, self.caller)

    def words(self, text: str) -> str:
        return in_console_words(text) if self.is_console else text

    def letters(self, ids: list[int], narrowing: Narrowing | None = None) -> DeadLetters:
        return DeadLetters(self.project, self.state, self.task, (), ids, narrowing)


class Arguments(BaseModel):
    """Of a GET in its query, and of a POST in its body."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Listing(Arguments):
    service: str | None = None
    limit: int = Field(default=100, ge=1, le=10_000)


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


get, post = partial(_endpoint, "GET"), partial(_endpoint, "POST")


def done(call: Call, act: Callable[[], str]) -> Done:
    try:
        message = act()
    except StillPausing as error:
        message = str(error)
    return Done(
        call.words(message), next(one for one in project_status(call.project, call.state) if one.name == call.name)
    )
