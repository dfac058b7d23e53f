"""`ismstream check --offline`: all that can be tried without a server or a secret."""

from collections.abc import Iterator
from functools import partial

from ismstream.config.loader import unread_files
from ismstream.config.log import LogSink
from ismstream.config.project import Project
from ismstream.model.expressions import Evaluator
from ismstream.model.findings import Notes
from ismstream.model.handlers import load_handler
from ismstream.model.row_parameters import as_columns
from ismstream.operations.check.project import Result, results_of


def check_offline(project: Project, absent: list[str]) -> Iterator[Result]:
    if absent:
        yield Result(None, "variables", "ok", f"not set, so their values are not checked: {', '.join(absent)}")
    yield from (Result(None, "topics", "warning", text) for text in unread_files(project.folder))
    for name, service in project.services.items():
        for sink in service.sinks:
            yield from results_of(name, f"sink {sink}", partial(_sink, project, name, sink))


def _sink(project: Project, name: str, sink: str) -> Notes:
    service, evaluator = project.services[name], Evaluator(project.services[name].source.timezone)
    config = service.sinks[sink]
    for own in config.variants if isinstance(config, LogSink) else [config]:
        texts = {"where": own.where} | {f"conditions.{key}": text for key, text in own.conditions.items()}
        # A plain name need not be an expression, such as `order` or `Net price`.
        texts |= {f"columns.{key}": text for key, text in (own.columns or {}).items() if not _is_name(text)}
        for key, text in ((key, text) for key, text in texts.items() if text):
            evaluator.parse(f"sinks.{sink}.{key}", as_columns(text, service.row_parameters))
        for handler in filter(None, (own.handler, own.table_handler, own.file_handler, own.statement_handler)):
            load_handler(handler, project.folder)
    yield "ok", "its settings, expressions and handlers can be read"


def _is_name(text: str) -> bool:
    return all(sign.isalnum() or sign in " _#." for sign in text)
