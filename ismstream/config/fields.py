"""The fields of a file's records, and the kinds of record that one file can mix."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ismstream.config.values import AnyCase, Listed, Section, Text, TimePattern
from ismstream.model.parameters import used_in

MAX_DIGITS = 38


class FileField(Section):
    """A field of a record: a column, a fixed `value`, or the `sum` of a column."""

    name: Text | None = None
    """The column that the field holds."""
    value: str | None = None
    """A fixed text. In a header or a trailer it may hold parameters."""
    sum: Text | None = None
    """In a header or a trailer: the column whose sum the field holds."""
    record: Text | None = None
    """The one kind of record that `sum` or `#DATA_COUNT#` is taken over."""
    length: int | None = Field(default=None, ge=1, le=2**20)  # in bytes
    """The field's length in bytes. Outside `fixed` it is a limit."""
    type: Annotated[Literal["text", "integer", "decimal", "date", "packed", "zoned"], AnyCase] = "text"
    """What the field holds. Any other value is a bad row."""
    format: TimePattern | None = None
    """The Java pattern of a date."""
    scale: int | None = Field(default=None, ge=0, le=MAX_DIGITS)
    """The digits after a number's point."""
    point: bool = True
    """`false` leaves a decimal's point out."""
    signed: bool = True
    """`false` for a packed or zoned number that has no sign."""
    null_text: Text | None = None
    """The text that stands for NULL in this field, such as `00000000`."""
    align: Annotated[Literal["left", "right"], AnyCase] = "left"
    """On which side of a fixed field the value stands."""
    fill: str = Field(default=" ", min_length=1, max_length=1)
    """The character that pads a fixed field."""
    truncate: bool = False
    """Cuts a text that is too long, and does not refuse its row."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"name": value}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.value is not None and self.sum:
            raise ValueError("give value or sum, not both")
        if self.record and not self.is_total:
            raise ValueError('record is for a sum, or for value: "#DATA_COUNT#"')
        if self.is_coded:
            return self._complete_coded()
        if self.given("signed"):
            raise ValueError("signed is for type: packed or zoned")
        if self.format and self.given("type") and self.type != "date":
            raise ValueError("format is a date pattern. Set type: date, or remove format")
        if self.type != "decimal" and (idle := self.given("scale", "point")):
            raise ValueError(f"{idle[0]} has no effect without type: decimal")
        if not self.point and self.scale is None:
            raise ValueError("point: false needs scale, the number of digits after the implied point")
        if self.truncate and (self.type != "text" or self.format or self.sum or not self.length):
            raise ValueError("truncate is for a text field with a length")
        is_text = (self.given("type") and self.type in ("text", "date") and not self.sum) or self.format
        if self.fill.isdigit() and self.align == "left" and not is_text:
            raise ValueError(f"a {self.fill} after a number would change it. Add align: right, or type: text")
        return self

    def _complete_coded(self) -> Self:
        if idle := self.given("point", "align", "fill", "truncate") + self.given("scale") * bool(self.format):
            raise ValueError(f"{idle[0]} has no effect on this {self.type} field. Remove it")
        if self.null_text and not re.fullmatch(rf"-?\d{{1,{max(1, self.digits - (self.scale or 0))}}}", self.null_text):
            raise ValueError(f"the null_text of a {self.type} field is a whole number that fits it")
        if self.length and self.digits > MAX_DIGITS:
            raise ValueError(f"length {self.length} makes {self.digits} digits, and the limit is {MAX_DIGITS}")
        if self.length and max(self.scale or 0, len(self.format or "")) > self.digits:
            raise ValueError(f"length {self.length} makes only {self.digits} digits")
        return self

    @property
    def is_column(self) -> bool:
        return self.value is None and self.sum is None

    @property
    def is_coded(self) -> bool:
        """Whether it is a mainframe's number, whose sign shares a byte with a digit."""
        return self.type in ("packed", "zoned")

    @property
    def is_number(self) -> bool:
        return not self.format and (self.type in ("integer", "decimal") or self.is_coded or bool(self.sum))

    @property
    def digits(self) -> int:
        return 2 * (self.length or 0) - 1 if self.type == "packed" else self.length or 0

    @property
    def is_total(self) -> bool:
        """Whether it changes when rows are added to the file."""
        return bool(self.sum or used_in(self.value or "") & {"DATA_COUNT", "END_SEQ"})

    @property
    def total_name(self) -> str:
        """Under which the sum, or the count of one kind of record, is kept."""
        return f"{self.record}.{self.sum or '#'}" if self.record else self.sum or ""


class RecordKind(Section):
    """One kind of record in a file that mixes several. Its `value` fields tell it from the others."""

    fields: list[FileField] = Field(min_length=1)
    """The fields of this kind of record, in order."""
    parent: Text | None = None
    """The kind of record that this one is a detail of, and follows."""
    inherit: Annotated[tuple[Text, ...], Listed] = ()
    """Columns of the parent that each of its details gets too."""

    @property
    def columns(self) -> list[str]:
        return [*self.inherit, *(str(field.name) for field in self.fields if field.is_column)]


def ancestors(kinds: dict[str, RecordKind], name: str) -> list[str]:
    parent = kinds[name].parent
    return [parent, *ancestors(kinds, parent)] if parent else []


def check_kinds(kinds: dict[str, RecordKind]) -> None:
    seen: dict[str, list[tuple[int, str | None]]] = {}
    for name, kind in kinds.items():
        if kind.parent and kind.parent not in seen:
            raise ValueError(
                f"records.{name}: its parent must be one of the kinds above it: {', '.join(seen) or 'none'}"
            )
        offered = {column.casefold() for column in kinds[kind.parent].columns} if kind.parent else set()
        if lacking := [column for column in kind.inherit if column.casefold() not in offered]:
            raise ValueError(f"records.{name}: it has no parent with a column {lacking[0]} to inherit")
        names = [column.casefold() for column in kind.columns]
        if len(names) == len(kind.inherit) or len(set(names)) < len(names):
            raise ValueError(f"records.{name}: it needs at least one column of its own, and each name once")
        values = [(at, field.value) for at, field in enumerate(kind.fields) if field.value is not None]
        if len(kinds) > 1 and (not values or values in seen.values()):
            raise ValueError(f"records.{name}: give it a field with a value that no other kind has, such as value: H")
        seen[name] = list(values)
