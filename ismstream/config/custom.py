"""A topic config whose source comes from another package."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, SecretStr

from ismstream.config.kinds import SOURCES
from ismstream.config.service import Service
from ismstream.config.source import PRIVATE_KEYS, Source
from ismstream.config.values import Text
from ismstream.model.columns import SERIAL

_SHARED = {"follow", "system", "options", "fetch_count", "interval", "busy_interval", "max_row_size", "timezone"}


class CustomSource(Source):
    follow: Annotated[Text, AfterValidator(SOURCES.check_installed)]  # type: ignore[assignment]
    """The name of the source in the entry points `ismstream.sources`."""
    system: Text = ""
    """An entry of `systems`, if the source needs one."""
    serial: Text = SERIAL
    """The column in which the producer numbers the changes. It cannot be set."""
    options: dict[Text, SecretStr] = Field(default_factory=dict)
    """The source's own settings."""

    @property
    def is_built_in(self) -> bool:
        return False

    def check(self) -> None:
        if idle := sorted(self.model_fields_set - {*_SHARED, *PRIVATE_KEYS}):
            raise ValueError(f"{idle[0]} has no effect with follow: {self.follow}. Remove it")


class CustomService(Service):
    source: CustomSource
    """A source from another package."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        source = value.get("source") if isinstance(value, dict) else None
        return isinstance(source, dict) and str(source.get("follow", "serial")).strip().lower() != "serial"
