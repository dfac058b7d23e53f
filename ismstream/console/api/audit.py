"""The audit trail."""

from dataclasses import dataclass

from pydantic import Field

from ismstream.console.api.endpoints import Call, Listing, get
from ismstream.state.audit import AuditEntry


class AuditListing(Listing):
    before: int | None = Field(default=None, ge=1, lt=2**63)


@dataclass(frozen=True)
class AuditPage:
    audit: list[AuditEntry]
    has_more: bool


@get("/audit")
def audit(call: Call, given: AuditListing) -> AuditPage:
    """Who did what, the newest first, or before the entry with the id `before`."""
    services = [given.service] if given.service else None
    found = call.state.audit.newest(services, given.limit + 1, given.before) if call.state.existing_tasks() else []
    return AuditPage(found[: given.limit], len(found) > given.limit)
