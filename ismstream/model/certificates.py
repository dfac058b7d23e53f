"""The remedy for a TLS certificate that Python refuses and other programs accept."""

import re

_STRICT = re.compile(r"Missing (Authority|Subject) Key Identifier|not marked critical|not include key usage")


def strictness(error: BaseException) -> str:
    if not _STRICT.search(str(error)):
        return ""
    return (
        "Python 3.13 and later check certificates strictly by RFC 5280, which many in-house CAs do not meet. "
        "Have it issued again with that extension, or run ismstream on Python 3.12."
    )
