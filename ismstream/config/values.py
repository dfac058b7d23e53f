"""The kinds of value that settings take. The reader hands every scalar over as text."""

import codecs
import re
from datetime import date
from typing import Annotated, Any
from zoneinfo import available_timezones

import ebcdic  # noqa: F401 - It adds the code pages that Python lacks.
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from ismstream.config.topic_names import is_topic_name
from ismstream.model.columns import match_name
from ismstream.model.dates import Pattern, fill_date, format_date, patterns_in, read_date

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 2**10, "mb": 2**20, "kib": 2**10, "mib": 2**20}
_ANY_DAY = date(2000, 1, 1)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | BaseModel) else cls.from_short_form(value)

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        """What a single value stands for where this section's map is expected."""
        return value

    @classmethod
    def suits(cls, value: Any) -> bool:
        """Whether a value is meant as this section, where one of several may stand."""
        return True

    def given(self, *names: str) -> list[str]:
        """Those of these settings that the file spells out."""
        return [name for name in names if name in self.model_fields_set]


def _quantity(value: object, units: dict[str, float] | dict[str, int], example: str) -> float:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not found or (found[2] not in units and float(found[1])):
        raise ValueError(f"'{value}' is not {example}")
    return float(found[1]) * units.get(found[2], 0)


def read_duration(value: object) -> float:
    return _quantity(value, _SECONDS, "a duration. Write a number and one of ms, s, m, h and d, such as 30s")


def _size(value: object) -> int:
    return int(_quantity(value, _BYTES, "a size. Write a number and one of B, KB and MB, such as 16MB"))


def _share(value: object) -> float:
    found = re.fullmatch(r"(\d{1,3}(?:\.\d*)?|\.\d+) *(%?)", str(value).strip())
    share = float(found[1]) / (100 if found[2] else 1) if found else 0
    if not 0 < share <= 1:
        raise ValueError(f"'{value}' is not a share above 0 and up to 100%. Write it like 5% or 0.05")
    return share


def _zone(name: str) -> str:
    found = match_name(name, available_timezones())
    if found is None:
        raise ValueError(f"'{name}' is not a time zone. Use an IANA name, such as Asia/Seoul or UTC")
    return found


def _handler(name: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"'{name}' is not a handler. Write module:callable")
    return name


def _date_pattern(pattern: str) -> str:
    format_date(_ANY_DAY, pattern)
    return pattern


def _table(name: str) -> str:
    fill_date(name, _ANY_DAY)
    return name


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError(
            f"'{name}' becomes part of a Kafka name, so it may hold only A-Z, a-z, 0-9, _, - and dots, 100 at most"
        )
    return name


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,39}", name):
        raise ValueError(f"'{name}' may hold only A-Z, a-z, 0-9 and _, 40 at most, and no digit first")
    return name


def _topic(name: str) -> str:
    if not is_topic_name(name):
        raise ValueError(f"'{name}' is not a topic's name, which holds A-Z, a-z, 0-9, _, - and dots, 249 at most")
    return name


def target_pattern(name: str) -> str:
    if ".." in name.split("/") or name.rpartition("/")[2] in ("", ".") or re.search(r"[\x00-\x1f\x7f\\*?]", name):
        raise ValueError("write the name of one file, without .., wildcards, backslashes or control characters")
    patterns_in(name)
    return name


def _suffix(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,40}", text) or text.endswith("."):
        raise ValueError("write what is added to the file's name, such as .done")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, UnicodeError):
        raise ValueError(f"'{name}' is not an encoding. Use Python's name, such as utf-8, cp949 or cp932") from None


def switch(value: Any) -> Any:
    """For a section that `true` turns on and `false` off."""
    if value is None or isinstance(value, dict | BaseModel):
        return value
    return {} if TypeAdapter(bool).validate_python(value) else None


def _word(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(read_duration)]
Size = Annotated[int, BeforeValidator(_size)]
Share = Annotated[float, BeforeValidator(_share)]
Day = Annotated[date, BeforeValidator(read_date)]
Zone = Annotated[str, AfterValidator(_zone)]
Text = Annotated[str, Field(min_length=1)]
HandlerName = Annotated[str, AfterValidator(_handler)]
DatePattern = Annotated[Text, AfterValidator(_date_pattern)]
TablePattern = Annotated[Text, AfterValidator(_table)]
Identifier = Annotated[str, AfterValidator(_identifier)]
Name = Annotated[str, AfterValidator(_name)]
Suffix = Annotated[str, AfterValidator(_suffix)]
TimePattern = Annotated[Text, AfterValidator(lambda text: Pattern(text).text)]
FilePattern = Annotated[Text, AfterValidator(target_pattern)]
TopicName = Annotated[str, AfterValidator(_topic)]
Encoding = Annotated[Text, AfterValidator(_encoding)]
Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
AnyCase = BeforeValidator(_word)
