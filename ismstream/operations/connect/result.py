"""What a conversion has made so far."""

from dataclasses import dataclass, field
from typing import Any

from ismstream.config.writing import as_identifier
from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.systems import system_of
from ismstream.operations.connect.transforms import Transforms

Config = dict[str, Any]


@dataclass
class Conversion:
    systems: dict[str, Config] = field(default_factory=dict)
    services: dict[str, Config] = field(default_factory=dict)
    users: dict[str, list[Connector]] = field(default_factory=dict)  # that each service is made of
    notes: list[str] = field(default_factory=list)  # what is not carried over
    steps: list[str] = field(default_factory=list)  # what the operator has to do
    registry: str | None = None

    def system(self, connector: Connector) -> str:
        name, system = system_of(connector, self.notes)
        while self.systems.setdefault(name, system) != system:
            name += "_2"
        return name

    def add(self, names: list[str], service: Config, users: list[Connector]) -> str:
        """Under the first of these names that is free. Kafka takes . and _ for the same."""
        taken = {name.replace(".", "_") for name in self.services}
        names = [*map(as_identifier, names), *(f"{as_identifier(names[-1])}_{n}" for n in range(2, len(taken) + 3))]
        name = next(name for name in names if name.replace(".", "_") not in taken)
        self.services[name], self.users[name] = service, users
        return name

    def differs(self, connector: Connector, what: str) -> None:
        """Its services would deliver other data than it has."""
        connector.changes_data = True
        self.notes.append(f"{connector.name}: {what}")


def hide(source: Config, transforms: Transforms, needed: list[str]) -> Transforms:
    """Has the source omit and mask what the transforms do, but for the columns that it needs. Returns those."""
    kept = {name.casefold() for name in needed}
    hidden = Transforms(
        excluded=[name for name in dict.fromkeys(transforms.excluded) if name.casefold() not in kept],
        masks={name: text for name, text in transforms.masks.items() if name.casefold() not in kept},
    )
    if hidden.excluded:
        source["omit"] = [*source.get("omit", ()), *hidden.excluded]
    if hidden.masks:
        source["mask"] = source.get("mask", {}) | {name: {"constant": text} for name, text in hidden.masks.items()}
    return hidden
