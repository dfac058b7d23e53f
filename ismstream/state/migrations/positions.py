"""The position as formats 1 to 4 stored it."""

from typing import Any

_SHARED = ("period", "date", "serial")


def with_offset(position: dict[str, Any]) -> dict[str, Any]:
    own = {
        "last_rows" if name == "witnesses" else name: value for name, value in position.items() if name not in _SHARED
    }
    return {name: position[name] for name in _SHARED} | {"offset": own | {"at": [position[name] for name in _SHARED]}}
