"""Reads a running project's files again when they change. A service whose file has a fault keeps its configuration."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ismstream.config.loader import PROJECT_FILE, read_project, topic_files
from ismstream.config.project import Project
from ismstream.model.errors import WrongCall

log = logging.getLogger("ismstream")
_LOOK_SECONDS = 1.0
_NEED_A_START = ("kafka", "state", "prefix", "console")


class Reloader:
    def __init__(self, project: Project, *, has_kafka: bool) -> None:
        self.project = project
        self._has_kafka = has_kafka
        self._seen = self._stamps()
        self._read: object = None  # The files may have changed since they were first read.
        self._look_due = time.monotonic() + _LOOK_SECONDS
        self._said: set[str] = set()

    def _stamps(self) -> list[object]:
        stamps: list[object] = []
        for file in (self.project.folder / PROJECT_FILE, *topic_files(self.project.folder)):
            with suppress(OSError):
                about = file.stat()
                stamps.append((file.name, about.st_mtime_ns, about.st_size, about.st_ino))
        return stamps

    def is_due(self) -> bool:
        """Whether the files have changed, and have since been left alone for a moment."""
        if time.monotonic() < self._look_due:
            return False
        before, self._seen, self._look_due = self._seen, self._stamps(), time.monotonic() + _LOOK_SECONDS
        if before == self._seen == self._read:  # Many files are looked at less often.
            self._look_due += len(self._seen) / 50
        return before == self._seen != self._read

    def reload(self, *, anyway: bool) -> list[str]:
        """Returns the services whose configuration is now another. `anyway` is for a secret in a file."""
        stamps, old = self._stamps(), self.project
        if stamps == self._read and not anyway:
            return []
        self._read = stamps
        try:
            new = read_project(old.folder)
        except WrongCall as error:
            # Only the place, since the cause may quote a part of a password that lacks its quotes.
            place = re.match(r"[^:\s]+:\d+", error.cause)
            text = f"{place[0] if place else PROJECT_FILE} has a fault, which `ismstream check` names"
            self._say([f"the configuration is not taken over: {text}"])
            self.project = replace(old, broken=dict.fromkeys(old.services, text))
            return []
        kept = {name: getattr(old.settings, name) for name in _NEED_A_START}
        notes = [
            f"a change to `{name}` needs a new start"
            for name in _NEED_A_START[:3]
            if getattr(new.settings, name) != kept[name]
        ]
        broken = new.broken | {
            name: "it needs Kafka, which was not started. Start the project again"
            for name, service in new.services.items()
            if service.needs_kafka and not self._has_kafka
        }
        for name in new.services.keys() & old.services.keys():
            if new.services[name].kind != old.services[name].kind:
                broken[name] = "a service cannot change its kind. Give the file another name"
        broken = {name: text for name, text in broken.items() if name in (old.chosen or broken)}
        services = {
            name: one
            for name, one in new.services.items()
            if name in (old.chosen or new.services) and name not in broken
        }
        changed = [
            name
            for name, one in services.items()
            if name in old.services and (one != old.services[name] or _uses_changed(old, new, name))
        ]
        # One that goes on as it was may need a system that is gone from the file.
        settings = new.settings.model_copy(update={**kept, "systems": old.settings.systems | new.settings.systems})
        services |= {name: old.services[name] for name in broken if name in old.services}
        self._say(notes + [f"{name}: its file is not taken over: {text}" for name, text in broken.items()])
        for name in old.services.keys() - services.keys():
            log.warning("%s: its file is gone, so it is no longer served", name)
        self.project = replace(old, settings=settings, services=dict(sorted(services.items())), broken=broken)
        return changed

    def _say(self, notes: list[str]) -> None:
        for note in (note for note in notes if note not in self._said):
            log.warning("%s", note)
        self._said = set(notes)


def _uses_changed(old: Project, new: Project, name: str) -> bool:
    service, before, now = new.services[name], old.settings, new.settings
    users: tuple[Any, ...] = (
        service.source,
        *service.sinks.values(),
        *service.post_tasks,
        *getattr(service, "pre_tasks", ()),
    )
    shared = ("ignore_duplicates", "schema_registry", "ledger_retention", "agents")
    return any(before.systems.get(str(user.system)) != now.systems.get(str(user.system)) for user in users) or any(
        getattr(before, key) != getattr(now, key) for key in shared
    )
