"""The tables of sources, targets and stores, which other packages extend by entry point."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

from ismstream.model.errors import Misconfigured


@dataclass(frozen=True)
class Kinds:
    """Names, each with a class as `module:Class`. A class is imported only when a project uses it."""

    group: str
    built_in: Mapping[str, str]
    replaceable: Mapping[str, str] = field(default_factory=dict)  # ours too, unless a package has the name

    @property
    def paths(self) -> dict[str, str]:
        installed = {point.name: point.value for point in entry_points(group=self.group)}
        return {**self.replaceable, **installed, **self.built_in}

    def path(self, name: str) -> str | None:
        return self.built_in.get(name) or self.paths.get(name)

    def load(self, name: str) -> Any:
        try:
            found = pkgutil.resolve_name(str(self.path(name)))
        except Exception as error:
            cause = f"{self.path(name)} in {self.group} cannot be loaded: {type(error).__name__}: {error}"
            raise Misconfigured(cause, "Correct the entry point, or install what its module imports.") from error
        if lacking := sorted(getattr(found, "__abstractmethods__", ())):
            raise Misconfigured(f"{self.path(name)} lacks the method {lacking[0]}", "Add it to the class.")
        return found

    def check_installed(self, name: str) -> str:
        """For a setting that names another package's class."""
        if name in self.built_in or name not in self.paths:
            known = ", ".join(sorted(self.paths.keys() - self.built_in.keys())) or "none"
            raise ValueError(f"no installed package has {name} in the entry points {self.group}. There are: {known}")
        return name


SOURCES = Kinds(
    "ismstream.sources",
    {
        "serial": "ismstream.producers.sources.serial.source:SerialSource",
        "log": "ismstream.producers.sources.log.source:LogReader",
        "timestamp": "ismstream.producers.sources.timestamp.source:TimestampReader",
        "topic": "ismstream.producers.sources.topic.source:TopicReader",
    },
)
# In this order the targets of a lane take part in a commit.
TARGETS = Kinds(
    "ismstream.targets",
    {
        "table": "ismstream.sinks.table.target:TableTarget",
        "file": "ismstream.sinks.file.target:FileTarget",
        "topic": "ismstream.sinks.topic.target:TopicTarget",
    },
)
STORES = Kinds(
    "ismstream.stores",
    {
        "file": "ismstream.files.stores.local:LocalStore",
        **dict.fromkeys(("ftp", "ftps"), "ismstream.files.stores.ftp:FtpStore"),
        **dict.fromkeys(("sftp", "ssh"), "ismstream.files.stores.sftp:SftpStore"),
    },
    {
        "s3": "ismstream.files.stores.s3:S3Store",
        **dict.fromkeys(("gs", "az"), "ismstream.files.stores.objects:ObjectStore"),
    },
)
