"""The JSON API. Importing a file here declares its endpoints."""

from ismstream.console.api import audit, backfills, dead_letters, jobs, services
from ismstream.console.api.endpoints import ENDPOINTS, Call, Endpoint, NotFound

__all__ = ["ENDPOINTS", "Call", "Endpoint", "NotFound", "audit", "backfills", "dead_letters", "jobs", "services"]
