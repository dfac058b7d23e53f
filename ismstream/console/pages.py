"""The console's pages. They show what the API returns, and their buttons call it."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ismstream.console import api
from ismstream.console.api import Arguments, Call, Limit, Listing
from ismstream.console.watch import Sample, Watch
from ismstream.operations.status import ServiceStatus

Page = Callable[[Call, Watch], tuple[str, dict[str, Any]]]
_URGENCY = ("failed", "retrying", "offline", "aborted", "paused", "running", "new", "disabled")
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


def _urgency(status: ServiceStatus) -> tuple[object, ...]:
    is_behind = (status.lag_seconds or 0) > 60
    return _URGENCY.index(status.state), not (status.config_error or is_behind), status.name


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {"number": _number, "duration": _duration, "spark": _spark, "size": _size}
_TEMPLATES.globals |= {kind: Markup(text) for kind, text in _ASSETS.items()}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(**values)


def _services(call: Call, watch: Watch) -> tuple[str, dict[str, Any]]:
    found = sorted(api.services(call, Arguments())["services"], key=_urgency)
    return "services", {"services": found, "trends": {one.name: list(watch.trends[one.name]) for one in found}}


def _service(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    detail = api.service(call, Arguments())
    jobs = api.jobs(call, Listing(service=call.name, limit=10))["jobs"] if detail.status.kind == "batch" else []
    return "service", {
        "detail": detail,
        "jobs": jobs,
        "audit": api.audit(call, Listing(service=call.name, limit=5))["audit"],
    }


def _letters(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    having = [
        one
        for one in api.services(call, Arguments())["services"]
        if one.dead_letters and one.name in call.project.services
    ]
    limit = Limit(limit=max(5, 100 // max(1, len(having))))
    return "letters", {
        "groups": [(one, api.dead_letters(replace(call, name=one.name), limit)["dead_letters"]) for one in having]
    }


def _jobs(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    names = [name for name, service in call.project.services.items() if service.kind == "batch"]
    return "jobs", {"services": names, "jobs": api.jobs(call, Listing())["jobs"]}


def _job(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    return "job", {"job": api.job(call, Arguments())}


def _audit(call: Call, _: Watch) -> tuple[str, dict[str, Any]]:
    return "audit", {"audit": api.audit(call, Listing(limit=200))["audit"]}


PAGES: dict[str, Page] = {
    "/": _services,
    "/services/{name}": _service,
    "/dead-letters": _letters,
    "/jobs": _jobs,
    "/jobs/{id}": _job,
    "/audit": _audit,
}
