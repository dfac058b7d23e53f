"""The console's pages. They show what the API returns, and their buttons call it."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ismstream.console.api import audit, dead_letters, jobs, services
from ismstream.console.api.endpoints import Arguments, Call
from ismstream.console.watch import Sample, Watch
from ismstream.console.wording import button_of, in_console_words
from ismstream.model.clock import iso_time, wall_clock
from ismstream.operations.status import ServiceStatus

Page = Callable[[Call, Watch], tuple[str, dict[str, Any]]]
_URGENCY = ("failed", "retrying", "offline", "aborted", "paused", "running", "new", "disabled")
_PAGE = 100
_ASSETS = {
    kind: resources.files(__package__).joinpath(f"templates/console.{kind}").read_text("utf-8")
    for kind in ("css", "js")
}
_HASHES = {kind: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for kind, text in _ASSETS.items()}
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_HASHES['css']}'; script-src 'sha256-{_HASHES['js']}'; img-src data:; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if 0 < seconds < 10 else f"{seconds:.0f} s"


def _size(count: int | None) -> str:
    return _number(None) if count is None else f"{count / 2**20:,.1f} MB"


def _spark(samples: Sequence[Sample]) -> dict[str, str]:
    """An SVG path in a box of 100 by 24, with a gap where the lag was unknown, and the same in words."""
    lags = [sample.lag_rows for sample in samples]
    known = [lag for lag in lags if lag is not None]
    top, step, path = max([1, *known]), 100 / max(1, len(lags) - 1), ""
    for at, lag in enumerate(lags):
        if lag is not None:
            path += f"{'L' if at and lags[at - 1] is not None else 'M'}{at * step:.0f} {22 - 20 * lag / top:.0f}"
    before, now = known[-6:][:1], known[-1:]
    return {
        "path": path,
        "word": "unknown" if len(known) < 2 else "rising" if now > before else "falling" if now < before else "steady",
    }


def _urgency(status: ServiceStatus, is_stuck: bool) -> tuple[object, ...]:
    """Whatever waits for a person comes first, in whichever state the service is."""
    has_fault = status.config_error or status.failed_jobs or status.overdue_since or is_stuck
    is_unfilled = status.backfill and status.backfill.state == "failed"
    differs = any(sink.verified and sink.verified.outcome in ("differs", "failed") for sink in status.sinks)
    has_note = (status.lag_seconds or 0) > 60 or any(sink.lacks_history for sink in status.sinks)
    return not (has_fault or is_unfilled or differs), _URGENCY.index(status.state), not has_note, status.name


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {"number": _number, "duration": _duration, "spark": _spark, "size": _size}
_TEMPLATES.filters |= {"words": in_console_words, "button": button_of, "iso": iso_time}
_TEMPLATES.globals |= {kind: Markup(text) for kind, text in _ASSETS.items()}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(**values)


def _services(call: Call, watch: Watch) -> tuple[str, dict[str, Any]]:
    found = services.services(call, Arguments())["services"]
    stuck = {one.name for one in found if watch.stuck(one)}
    found = sorted(found, key=lambda one: _urgency(one, one.name in stuck))
    trends = {one.name: list(watch.trends[one.name]) for one in found}
    return "services", {"services": found, "trends": trends, "stuck": stuck}


def _service(call: Call, watch: Watch) -> tuple[str, dict[str, Any]]:
    detail = services.service(call, Arguments())
    own_jobs = jobs.jobs(call, jobs.JobListing(service=call.name, limit=10)) if detail.status.kind == "batch" else None
    actions = audit.audit(call, audit.AuditListing(service=call.name, limit=5))
    is_stuck = watch.stuck(detail.status)
    return "service", {"detail": detail, "jobs": own_jobs, "audit": actions, "now": wall_clock(), "is_stuck": is_stuck}


def _letters(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    query, known = dict(call.query), call.project.services
    chosen, every = query.pop("service", None), services.services(call, Arguments())["services"]
    having = [one for one in every if one.name in known and (one.name == chosen if chosen else one.dead_letters)]
    listing = dead_letters.LetterListing.model_validate({"limit": max(5, _PAGE // max(1, len(having)))} | query)
    groups = [(one, dead_letters.dead_letters(replace(call, name=one.name), listing)) for one in having]
    serial = {name for name, one in known.items() if one.kind == "deferred" and one.source.follow == "serial"}
    return "letters", {"groups": groups, "search": listing.search or "", "chosen": chosen, "serial_services": serial}


def _jobs(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    names = [name for name, service in call.project.services.items() if service.kind == "batch"]
    listing = jobs.JobListing.model_validate(call.query)
    return "jobs", {"services": names, "jobs": jobs.jobs(call, listing), "listing": listing}


def _job(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    return "job", {"job": jobs.job(call, Arguments())}


def _audit(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    listing = audit.AuditListing.model_validate(call.query)
    return "audit", {"audit": audit.audit(call, listing), "listing": listing}


PAGES: dict[str, Page] = {
    "/": _services,
    "/services/{name}": _service,
    "/dead-letters": _letters,
    "/jobs": _jobs,
    "/jobs/{id}": _job,
    "/audit": _audit,
}
