"""The rules that hold between the sections of a batch service's config, and between it and the systems."""

import stat

from ismstream.config.batch import BatchService, JobTask
from ismstream.config.document import Place
from ismstream.config.project import Settings
from ismstream.config.rules import (
    Findings,
    check_kinds,
    check_placeholders,
    check_sinks,
    check_store,
    check_task_system,
)
from ismstream.config.values import Section
from ismstream.model import row_parameters, sqltext
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import OF_JOB


def check_batch(service: BatchService, settings: Settings) -> Findings:
    stages = {"pre_tasks": service.pre_tasks, "post_tasks": service.post_tasks}
    tasks = {(stage, at): task for stage, listed in stages.items() for at, task in enumerate(listed)}
    if wrong := list(check_kinds(service, settings, tasks, reads_files=service.source.reads_files)):
        yield from wrong
        return
    for place, task in tasks.items():
        yield from (((*place, *inner), text) for inner, text in _check_task(task, service, settings))
    for at in (at for at, task in enumerate(service.post_tasks) if task.each_attempt):
        yield ("post_tasks", at, "each_attempt"), "this is for a pre task. Remove it"
    yield from check_placeholders(service, {*OF_JOB, *service.parameters})
    if service.parallel:
        yield ("parallel",), "a job's blocks are applied one at a time. Remove parallel"
    if not service.commit.two_phase and len(service.sinks) > 1:
        yield ("commit",), "a job has one place to go on from, so its sinks commit together. Remove two_phase"
    if service.agent and service.agent not in settings.agents:
        yield ("agent",), f"there is no such agent. The agents are: {', '.join(settings.agents) or 'none'}"
    if service.agent and not service.is_direct:
        yield ("agent",), "an agent moves files as they are. Remove it, or each format, mapping and table"
    if service.is_direct and (idle := service.given("topic", "commit") + service.source.given("fetch_count")):
        yield (), f"{idle[0]} has no effect while files are moved as they are. Remove it, or give the source a format"
    yield from _check_source(service, settings)
    yield from _check_records(service)
    yield from _check_row_parameters(service)
    sections: dict[Place, Section] = {("sinks", name): sink for name, sink in service.sinks.items()}
    for where, section in {("source",): service.source, **sections}.items() if service.agent else ():
        for key in section.given("watch", "marker", "pgp"):
            yield (*where, key), "an agent cannot do this. Remove it, or let the server reach the files itself"
    if not service.agent:
        yield from check_sinks(service, settings, [name for name in service.sinks if name not in service.file_sinks])
        for name in service.file_sinks:
            yield from ((("sinks", name, *place), text) for place, text in _check_file(name, service, settings))


def _check_source(service: BatchService, settings: Settings) -> Findings:
    source = service.source
    if service.schedule and source.reads_files and not source.file:
        yield ("schedule",), "a scheduled job has no request that could name its file. Add source.file"
    for name in sorted(name for name in service.row_parameters if name.startswith("SRC_FILE_")):
        if not source.reads_files:
            yield ("sinks",), f"#{name}# is not filled in, since the source is no file. Remove it"
    try:
        if source.query:
            dialect = settings.database(source.system).dialect
            sqltext.without_tail(source.query, dialect)
            sqltext.bind(source.query, dialect, dict.fromkeys(OF_JOB, "name"))
    except (ValueError, Misconfigured) as error:
        yield ("source", "query"), str(error)


def _check_records(service: BatchService) -> Findings:
    kinds = service.source.kinds
    for name, sink in service.sinks.items():
        if sink.tables is not None:
            yield ("sinks", name, "tables"), "list a table for one or more kinds of record, or remove tables"
        elif sink.record and sink.record not in kinds:
            known = f"Its kinds are {', '.join(kinds)}" if kinds else "Give its format `records`"
            yield ("sinks", name), f"the source has no kind of record {sink.record}. {known}"
        elif kinds and not (sink.record or sink.writes_file):
            remedy = "Give each its own under `tables`, or name one as `record`"
            yield ("sinks", name), f"the source has the kinds of record {', '.join(kinds)}. {remedy}"


def _check_row_parameters(service: BatchService) -> Findings:
    layout, used = service.source.format, service.row_parameters
    if both := sorted(used & (layout.header_names if layout else set()) & {*OF_JOB, *service.parameters}):
        yield ("source", "format", "header"), f"#{both[0]}# is a parameter and a field of the header. Rename the field"
    for name, sink in service.sinks.items():
        for key, text in ((key, text) for key, texts in sink.expressions.items() for text in texts):
            try:
                row_parameters.as_columns(text, used)
            except Misconfigured as error:
                yield ("sinks", name, key), str(error)
            if late := sorted(row_parameters.used_by(text, used) & set(row_parameters.KNOWN_LATER)):
                yield ("sinks", name, key), f"#{late[0]}# is not known when a row is read. Use it in a post task"


def _check_file(name: str, service: BatchService, settings: Settings) -> Findings:
    sink, layout = service.sinks[name], None
    if not service.is_direct:
        if not settings.store(sink.system).rename:
            yield ("system",), f"a job's file is built under another name, and {sink.system} has rename: false"
        permissions = sink.overriding(settings.store(sink.system)).permissions
        if permissions is not None and not permissions & stat.S_IWUSR:
            yield (
                ("permissions",),
                f"a job's file grows block by block, which {permissions:03o} forbids. Let its owner write",
            )
        try:
            # Another name, or its suffix, is known only to a job.
            is_known = sink.given("format") or (sink.file and not sink.file.endswith("#"))
            layout = service.target_format(name, sink.file or "") if is_known else None
        except ValueError as error:
            yield (), str(error)
    yield from check_store(sink, layout, settings)


def _check_task(task: JobTask, service: BatchService, settings: Settings) -> Findings:
    yield from check_task_system(task, service, settings, None)
    if "TGT_FILE_NAME" in task.parameters and not service.file_sinks:
        yield (task.kind,), "#TGT_FILE_NAME# needs a sink that writes a file"
