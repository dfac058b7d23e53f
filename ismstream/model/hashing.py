"""Names that stay the same from run to run. They are stored, so the function may not change."""

import hashlib


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
