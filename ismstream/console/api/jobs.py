"""Requests, lists, retries and cancels batch jobs."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from ismstream.console.api.endpoints import Arguments, Call, Listing, get, post
from ismstream.jobs.requests import JobStatus
from ismstream.model.parameters import check_own_name, read_pairs
from ismstream.state.jobs import Request


def _pairs(value: object) -> object:
    if isinstance(value, dict):
        return {check_own_name(name): str(one) if type(one) in (int, float) else one for name, one in value.items()}
    return read_pairs(filter(None, [value])) if isinstance(value, str) else value


Pairs = Annotated[
    dict[str, str], BeforeValidator(_pairs, json_schema_input_type=dict[str, str] | str), Field(default_factory=dict)
]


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


class JobListing(Listing):
    before: str | None = None


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobStatus]
    has_more: bool


@dataclass(frozen=True)
class JobAnswer(JobStatus):
    message: str = ""


@dataclass(frozen=True)
class Caution:
    text: str


def _answer(call: Call, id_: str, message: str) -> JobAnswer:
    status = call.requests.status(id_)
    return JobAnswer(**vars(status), message=message.format(id=id_, state=status.state))


@post("/services/{name}/jobs")
def request_job(call: Call, given: NewJob) -> JobAnswer:
    """Request a batch job. An id that is taken by the same request retries that job."""
    id_ = call.requests.request(call.service, given.id, Request(**given.model_dump(exclude={"id"})))
    return _answer(call, id_, "The job {id} is requested")


@get("/services/{name}/repeats")
def repeats(call: Call, given: Arguments) -> Caution:
    """Whether a new job could repeat the rows of an unfinished one. The text is empty if not."""
    return Caution(call.words(call.requests.warning_of_repeats(call.service) or ""))


@get("/jobs")
def jobs(call: Call, given: JobListing) -> JobPage:
    """The batch jobs, the newest first, or those older than the job `before`."""
    found = call.requests.newest([given.service] if given.service else None, given.limit + 1, given.before)
    return JobPage(found[: given.limit], len(found) > given.limit)


@get("/jobs/{id}")
def job(call: Call, given: Arguments) -> JobStatus:
    """One job with its progress and its history."""
    return call.requests.status(call.job)


@post("/jobs/{id}/retry")
def retry(call: Call, given: Retry) -> JobAnswer:
    """Go on after the job's last committed block."""
    is_new = call.requests.retry(call.job, accept=given.accept_changes)
    return _answer(call, call.id, "The job {id} is retried" if is_new else "Nothing to retry: {id} is {state}")


@post("/jobs/{id}/cancel")
def cancel(call: Call, given: Arguments) -> JobAnswer:
    """Stop a job."""
    is_new = call.requests.cancel(call.job)
    return _answer(call, call.id, "The job {id} is {state}" if is_new else "Already ended: {id} is {state}")
