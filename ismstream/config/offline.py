"""Reads a project where its variables and secret files are absent, as in a team's CI."""

import re
from pathlib import Path
from typing import Any

from ismstream.config.document import Document, Place
from ismstream.config.loader import read_project, topic_files
from ismstream.config.project import Project
from ismstream.model.hashing import short_hash

_FORMS = {
    "port": "1", "bootstrap.servers": "{}:9092", "listen": "127.0.0.1:6066",
    "url": "https://{}", "schema_registry": "https://{}",
}  # fmt: skip


def read_offline(folder: Path) -> tuple[Project, list[str]]:
    """Also returns the variables and files for which a value was made up."""
    folder, absent = folder.resolve(), dict[str, None]()
    users = [user for file in topic_files(folder) for user in _users(Document(file, folder, lambda *_: "").data or {})]

    def stand_in(written: str, place: Place, value: str) -> str:
        absent[written], word = None, f"offline{short_hash(written)}"
        if value != written:
            return "1" if re.search(rf"[^/:]:{re.escape(written)}(/|$)", value) else word  # A port, or any other part.
        if place == ("state",) or (place[0] == "systems" and place[2:] in ((), ("url",))):
            own = [user for user in users if place[1:2] == (user.get("system"),)]
            has_files = any({"file", "file_handler", "watch"} & user.keys() for user in own)
            return f"file:///{word}" if has_files else f"postgresql://{word}/db"
        return _FORMS.get(str(place[-1]), "{}").format(word)

    return read_project(folder, stand_in), list(absent)


def _users(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The source and the sinks."""
    sinks = data["sinks"].values() if isinstance(data.get("sinks"), dict) else ()
    return [one for one in (data.get("source"), *sinks) if isinstance(one, dict)]
