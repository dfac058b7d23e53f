"""A job's target files: their names, and their publication once all is delivered."""

import posixpath
import secrets
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

from ismstream.files.names import fill_name, promised_form
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import FileTransfer, SourceFile, TargetFile
from ismstream.jobs.parameters import check_given, moment_of, of_source
from ismstream.model.errors import Diverged, IsmError, Misconfigured
from ismstream.model.faults import Point, reach
from ismstream.model.handlers import load_handler
from ismstream.model.hashing import short_hash
from ismstream.model.parameters import Parameters
from ismstream.model.suffixes import looks_encrypted
from ismstream.state.jobs import file_step


def target_of(planned: dict[str, Any]) -> TargetFile:
    return TargetFile(**{field.name: planned[field.name] for field in fields(TargetFile)})


def planned_files(steps: dict[str, Any]) -> list[dict[str, Any]]:
    """Each is a target file with the `sink`, the `source` and the `parameters` that it is for."""
    return sorted(
        (planned for name, planned in steps.items() if name.startswith("aim ")), key=lambda planned: planned["order"]
    )


class TargetFiles:
    def __init__(self, attempt: Attempt, transfer: FileTransfer) -> None:
        self._attempt = attempt
        self._transfer = transfer
        self._service = attempt.service

    def name(self, sink: str, parameters: Parameters) -> str:
        config, requested = self._service.sinks[sink], self._attempt.job.request.target_file
        if requested or not config.file_handler:
            name = requested or fill_name(config.file or "#SRC_FILE_NAME#", parameters, moment_of(parameters))
            if not (requested or config.file):
                name = self._service.source.inner_name(name) + ".pgp" * bool(config.pgp)
        else:
            name = load_handler(config.file_handler, self._attempt.project.folder)(dict(parameters))
        if not isinstance(name, str) or not name:
            raise Misconfigured(
                f"the sink {sink} has {name!r} as its file's name", "Give it one, or give --target-file."
            )
        return name

    def plan(self, parameters: Parameters, files: list[SourceFile] | None, *, has_begun: bool) -> None:
        """`files` is None for a database source. `if_exists` is decided here, once for the job."""
        attempt = self._attempt
        if not has_begun:
            stale = planned_files(attempt.steps)
            for planned in stale:
                with attempt.landing(), suppress(IsmError):  # It may be the very system that has been corrected.
                    self._transfer.discard(target_of(planned))
            attempt.note(
                {
                    step: None
                    for planned in stale
                    for step in (file_step(planned["sink"], planned["source"]), f"copy {planned['tag']}")
                }
            )
        sources: dict[Any, Parameters] = {parameters["SRC_TABLE_NAME"]: {}}
        sources = (
            sources if files is None else {file.name: of_source(self._service, file.name, file.path) for file in files}
        )
        plans: dict[str, dict[str, Any]] = {}
        for sink in self._service.file_sinks:
            known: dict[str, TargetFile] = {}
            work_key = secrets.token_hex(64) if self._service.sinks[sink].pgp else None
            for source, about in sources.items():
                if file_step(sink, source) in attempt.steps:
                    continue
                if has_begun:
                    raise Misconfigured(f"the sink {sink} was not there when the job began", "Run a new job.")
                attempt.pause()
                own = {**parameters, **about}
                name = self.name(sink, own)
                known[name] = target = self._target(sink, name, source, known.get(name), own)
                more = {"sink": sink, "source": source, "order": len(plans)}
                if not self._service.is_direct:
                    more |= {"work_key": work_key, "in_parts": not self._transfer.can_append(target)}
                plans[file_step(sink, source)] = {
                    **asdict(target),
                    **more,
                    "parameters": {**own, "TGT_FILE_NAME": target.path},
                }
        _check_distinct(list(plans.values()), files or [])
        attempt.note(plans)

    def _target(self, sink: str, name: str, source: str | None, same: TargetFile | None, own: Parameters) -> TargetFile:
        config, job, is_direct = self._service.sinks[sink], self._attempt.job, self._service.is_direct
        if same and not is_direct:
            return same
        if same and config.if_exists != "append":
            raise Misconfigured(
                f"several source files would all become {name}",
                "Leave the target's name out, put #SRC_FILE_NAME# into it, or set if_exists: append.",
            )
        (has, is_zipped), (says, says_zipped) = map(
            promised_form, (self._service.source.inner_name(source or ""), config.inner_name(name))
        )
        if is_direct and ((has and says and has != says) or (is_zipped != says_zipped and (has or says))):
            raise Misconfigured(
                f"{source} would be copied as it is, and {name} is the name of another format",
                "Keep the suffix. Or give the source a format, such as format: csv, and its rows are converted.",
            )
        if same:
            _check_joinable(name)
        if not is_direct:
            try:
                check_given(self._service.target_format(sink, name).parameters, own, "main")
            except ValueError as error:
                raise Misconfigured(f"the sink {sink} cannot write {name}: {error}") from None
        tag = f"job-{short_hash(job.task, job.number, sink, name, is_direct and source)}"
        settings = (config.if_exists, config.permissions, config.transfer_mode, same and same.server)
        # A directory that a request names may be a slip of the hand.
        makes_directory = not (job.request.target_file and posixpath.dirname(name))
        return self._transfer.aim(TargetFile(str(config.system), name, tag, *settings), not is_direct, makes_directory)  # type: ignore[arg-type]

    def _place(self, target: TargetFile) -> int:
        if (offset := self._transfer.place(target)) and self._service.is_direct:
            _check_joinable(target.name)
        return offset

    def publish(self, target: TargetFile, size: int, head: int = 0) -> None:
        attempt, step = self._attempt, f"placed {target.tag}"

        def land() -> int:
            if f"refused {target.tag}" in attempt.steps and (
                target.if_exists != "append" or attempt.job.accepts_changes
            ):
                attempt.note({step: None, f"refused {target.tag}": None})  # It was not published, so look again.
            again, attempt.progress.doing = step in attempt.steps, f"publishing {target.name}"
            offset = attempt.once(step, partial(self._place, target))
            reach(Point.JOB_PLACED)
            try:
                with attempt.landing():
                    self._transfer.publish(target, size, head, offset, again)
            except (Misconfigured, Diverged) as error:
                attempt.note({f"refused {target.tag}": True})
                error.remedy += " A retry with --accept-changes appends them at its present end." * bool(offset)
                raise
            reach(Point.JOB_PUBLISHED)
            return offset + size - head if offset else size

        attempt.once(f"published {target.tag.removesuffix('-whole')}", land)

    def mark(self, planned: dict[str, Any]) -> None:
        if marker := self._service.sinks[planned["sink"]].marker:
            file = target_of(planned)
            file = replace(file, name=file.name + marker, tag=f"{file.tag}-marker", if_exists="overwrite")
            if f"placed {file.tag}" not in self._attempt.steps:
                self._transfer.stage_empty(file)
            self.publish(file, 0)


def _check_joinable(name: str) -> None:
    if promised_form(name)[0] in ("zip", "parquet", "avro", "xlsx") or looks_encrypted(name):
        raise Misconfigured(
            f"a part of {name} could no longer be read once a second file is appended to it",
            "Give each file a name of its own, or move the earlier one away.",
        )


def _check_distinct(plans: list[dict[str, Any]], files: list[SourceFile]) -> None:
    sources, writers = {file.url for file in files}, dict[str, str]()
    for planned in plans:
        if planned["url"] in sources:
            raise Misconfigured(
                f"the target {planned['path']} is a source file itself", "Give it another name or system."
            )
        if (first := writers.setdefault(planned["url"], planned["sink"])) != planned["sink"]:
            raise Misconfigured(
                f"the sinks {first} and {planned['sink']} both write {planned['path']}", "Give each its own."
            )
