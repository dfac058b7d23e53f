"""What a job's #NAME# parameters stand for in each of its stages."""

import posixpath
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Literal

from ismstream.config.batch import BatchService, JobTask
from ismstream.config.project import Settings
from ismstream.jobs.attempt import Attempt
from ismstream.model import sqltext
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured
from ismstream.model.handlers import Period, load_handler
from ismstream.model.parameters import OF_JOB, Parameters, Value, as_one_text, check_own_name, start_of, used_in
from ismstream.sinks.block_parameters import time_text
from ismstream.state.jobs import Job, Request

Stage = Literal["pre", "main", "post"]
_NEVER = "1970-01-01 00:00:00"
_FLAGS = {"pre": "--pre-param", "main": "--param", "post": "--post-param"}


def given(service: BatchService, request: Request, stage: Stage) -> dict[str, str]:
    own = {"pre": request.pre_parameters, "main": {}, "post": request.post_parameters}[stage]
    return service.parameters | request.parameters | own


def used_by_task(task: JobTask, settings: Settings) -> set[str]:
    if not task.is_sql:
        return task.parameters
    dialect = settings.database(task.system).dialect
    return sqltext.placeholders(task.statement(dialect), dialect)


def needed(service: BatchService, request: Request, settings: Settings, stage: Stage) -> set[str]:
    if stage != "main":
        tasks = service.pre_tasks if stage == "pre" else service.post_tasks
        return {name for task in tasks for name in used_by_task(task, settings)}
    source, sinks = service.source, service.file_sinks.values()
    names = used_in("" if request.source_file else source.file or "")
    names |= used_in("" if request.target_file else " ".join(sink.file or "" for sink in sinks))
    names |= {name for sink in sinks for name in sink.format.parameters}
    tables = [source.table, *(sink.table for sink in service.sinks.values())]
    names |= used_in(" ".join(filter(None, tables))) - {"TABLE_NAME"}
    names |= source.format.parameters if source.format else set()
    names |= service.row_parameters - (source.format.header_names if source.format else set())
    if source.query:
        names |= sqltext.placeholders(source.query, settings.database(source.system).dialect) - {"TABLE_NAME"}
    return names


def check_given(used: Collection[str], have: Collection[str], stage: Stage) -> None:
    if lacking := sorted(set(used) - set(have) - set(OF_JOB)):
        raise Misconfigured(
            f"#{lacking[0]}# has no value",
            f"Give it with {_FLAGS[stage]} {lacking[0]}=..., or under `parameters` in the topic config.",
        )


def of_stage(attempt: Attempt, stage: Stage) -> dict[str, Value]:
    """The built-in ones are the same in every attempt."""
    service, job, request = attempt.service, attempt.job, attempt.job.request
    fixed = attempt.once(
        "parameters",
        lambda: built_in(
            job.service, service, job.id, job.started_at or 0, attempt.state.jobs.last_success(job.task), request.date
        ),
    )
    own: dict[str, Value] = {**given(service, request, stage)}
    if service.parameter_handler:
        own = _handled(service.parameter_handler, attempt, stage, own, fixed)
    check_given(needed(service, request, attempt.project.settings, stage), own, stage)
    return own | fixed


def built_in(
    name: str, service: BatchService, id_: str, start: float, previous: Job | None, day: str | None
) -> dict[str, Value]:
    started = time_text(service, start)
    return {
        **dict.fromkeys(OF_JOB),
        "RULE_ID": name,
        "SERVICE_ID": name,
        "JOB_ID": id_,
        "PROC_DT": day or started[:10].replace("-", ""),
        "PROC_START_TIME": started,
        "PREV_PROC_START_TIME": time_text(service, previous.started_at or 0) if previous else _NEVER,
        "PREV_PROC_END_TIME": time_text(service, previous.ended_at or 0) if previous else _NEVER,
    }


def _handled(name: str, attempt: Attempt, stage: Stage, own: Parameters, fixed: Parameters) -> dict[str, Value]:
    handed = {**own, **fixed}
    answer = load_handler(name, attempt.project.folder)(stage, handed)
    answer = handed if answer is None else answer
    try:
        if not isinstance(answer, dict):
            raise ValueError(f"it is a {type(answer).__name__} and no dict")
        changed = {key: value for key, value in answer.items() if key not in fixed or value != fixed[key]}
        return {
            check_own_name(str(key)): value if value is None or type(value) is int else str(as_one_text(value))
            for key, value in changed.items()
        }
    except ValueError as error:
        raise Misconfigured(f"the answer of the handler {name}: {error}", "Correct the handler.") from None


def of_source(service: BatchService, name: str, path: str) -> dict[str, Value]:
    last = posixpath.basename(name)
    stem = posixpath.splitext(service.source.inner_name(last).removesuffix(".gz"))[0]
    return {"SRC_FILE_NAME": last, "SRC_FILE_STEM": stem, "SRC_FILE_PATH": path}


def period_of(parameters: Parameters, job: int) -> Period:
    started = start_of(parameters)
    return Period(str(parameters["SERVICE_ID"]), started.date(), job, started, parameters)


def moment_of(parameters: Parameters) -> Callable[[Pattern], datetime]:
    return lambda _: start_of(parameters)
