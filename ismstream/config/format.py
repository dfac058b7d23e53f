"""The `format` of a file or of a topic's records."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from ismstream.config.values import AnyCase, Encoding, HandlerName, Section, Text, TimePattern
from ismstream.model.dates import Pattern
from ismstream.model.parameters import used_in

_TEXT = ("encoding", "record_delimiter", "fields", "header", "trailer", "compression")
_SETTINGS = {
    "csv": (*_TEXT, "delimiter", "null_text", "escape_formulas"),
    "delimited": (*_TEXT, "delimiter", "null_text"),
    "fixed": _TEXT,
    "jsonl": ("encoding", "compression"),
    "avro": ("compression",),
    "parquet": ("compression",),
    "json": (),
}
_BY_SUFFIX = {
    "csv": {"type": "csv"}, "tsv": {"type": "csv", "delimiter": "\t"}, "jsonl": {"type": "jsonl"},
    "ndjson": {"type": "jsonl"}, "avro": {"type": "avro"}, "parquet": {"type": "parquet"},
}  # fmt: skip


def _delimiter(text: str) -> str:
    if any(typed in text for typed in ("\\n", "\\r", "\\t", "\\x", "\\u")):
        raise ValueError(f'YAML reads {text} as a control character only in double quotes. Write "{text}"')
    return text


Delimiter = Annotated[str, AfterValidator(_delimiter)]


class FileField(Section):
    """A field of a record: a column, a fixed `value`, or the `sum` of a column."""

    name: Text | None = None
    """The column that the field holds."""
    value: str | None = None
    """A fixed text. In a header or a trailer it may hold parameters."""
    sum: Text | None = None
    """In a header or a trailer: the column whose sum the field holds."""
    length: int | None = Field(default=None, ge=1, le=2**20)  # in bytes
    """The field's length in bytes. Outside `fixed` it is a limit."""
    type: Annotated[Literal["text", "integer", "decimal", "date"], AnyCase] = "text"
    """What the field holds. Any other value is a bad row."""
    format: TimePattern | None = None
    """The Java pattern of a date."""
    scale: int | None = Field(default=None, ge=0, le=38)
    """The digits after a decimal's point."""
    point: bool = True
    """`false` leaves a decimal's point out."""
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

    @property
    def is_column(self) -> bool:
        return self.value is None and self.sum is None

    @property
    def is_total(self) -> bool:
        """Whether it changes when rows are added to the file."""
        return bool(self.sum or used_in(self.value or "") & {"DATA_COUNT", "END_SEQ"})


def _header(value: Any) -> Any:
    """`true` is the columns' names, which is an empty group here."""
    if isinstance(value, list):
        return value or None
    return [] if TypeAdapter(bool).validate_python(value) else None


class Format(Section):
    settings: ClassVar[dict[str, tuple[str, ...]]] = _SETTINGS
    reads: ClassVar[bool] = False

    type: Annotated[Literal["csv", "delimited", "fixed", "jsonl", "avro", "parquet", "json"], AnyCase]
    """The kind of file or record."""
    encoding: Encoding = "utf-8"
    """The text's encoding, by any name that Python knows."""
    compression: Annotated[Literal["none", "gzip"], AnyCase] | None = None
    """Compresses the file. A name that ends in `.gz` turns it on too."""
    delimiter: Annotated[Delimiter, Field(min_length=1)] = ","
    """What stands between two fields."""
    record_delimiter: Annotated[Delimiter, BeforeValidator(lambda value: value or "")] = "\n"
    """What stands after each record."""
    null_text: str = ""
    """The text that stands for NULL, if not an empty field."""
    escape_formulas: bool = False
    """Puts `'` before a CSV text that a spreadsheet would run as a formula."""
    fields: list[FileField] | None = Field(default=None, min_length=1)
    """The fields of a record, in order. Without it, every column."""
    header: Annotated[list[FileField] | None, BeforeValidator(_header)] = None
    """`true` for the columns' names, `false` for no header, or the fields of a first record."""
    trailer: list[FileField] | None = Field(default=None, min_length=1)
    """The fields of a last record, such as a count and a sum."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"type": value}

    @classmethod
    def by_suffix(cls, name: str) -> Self | None:
        settings = _BY_SUFFIX.get(name.lower().removesuffix(".gz").rpartition(".")[2])
        return None if settings is None else cls.model_validate(settings)

    @classmethod
    def for_file(cls, name: str, given: Self | None) -> Self:
        """What the given format leaves open, the name's suffix decides."""
        layout = given or cls.by_suffix(name)
        if layout is None:
            raise ValueError("give the file a format, such as format: csv")
        if layout.type == "json":
            raise ValueError("a file holds JSON as one object a line. Write format: jsonl")
        zipped = layout.compression is None and name.lower().endswith(".gz")
        return layout.model_copy(update={"compression": "gzip"}) if zipped else layout

    def check_writable(self) -> None:
        if any(field.is_column for field in self.groups["header"] + self.groups["trailer"]):
            raise ValueError("the source's header or trailer has a field without a value. Give the sink a format")

    def check_append(self) -> None:
        remedy = "Give each file a name of its own"
        if self.type == "parquet":
            raise ValueError(f"nothing can be appended to a Parquet file. {remedy}")
        if self.trailer or self.has_totals_first:
            raise ValueError(f"a trailer or a total would be wrong after the next append. {remedy}, or leave them out")

    @property
    def has_totals_first(self) -> bool:
        return any(field.is_total for field in self.groups["header"])

    @property
    def parameters(self) -> set[str]:
        return used_in(" ".join(field.value or "" for group in self.groups.values() for field in group))

    @property
    def names_header(self) -> bool:
        return self.header == [] if self.given("header") else self.type == "csv"

    @property
    def groups(self) -> dict[str, list[FileField]]:
        return {"header": self.header or [], "fields": self.fields or [], "trailer": self.trailer or []}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if idle := sorted(self.model_fields_set - {"type", *self.settings[self.type]}):
            raise ValueError(f"{idle[0]} has no effect with type: {self.type}. Remove it")
        if self.type == "csv" and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise ValueError("a CSV's delimiter is one character other than a quote. Or use type: delimited")
        if self.type == "csv" and self.record_delimiter not in ("\n", "\r\n"):
            raise ValueError('a CSV\'s record_delimiter is "\\n" or "\\r\\n". Or use type: delimited')
        if self.type == "delimited" and not self.given("delimiter"):
            raise ValueError('give the delimiter between fields, such as delimiter: "|"')
        if self.type == "delimited" and self.record_delimiter and self.record_delimiter in self.delimiter:
            raise ValueError('the record_delimiter is part of the delimiter. For none, write record_delimiter: ""')
        if set(self.null_text) & set(self.delimiter + self.record_delimiter + '"\r\n'):
            raise ValueError("null_text holds a quote, a line break or a part of a delimiter")
        if self.type == "fixed" and (not self.fields or self.names_header):
            group = "header" if self.fields else "fields"
            raise ValueError(f"type: fixed needs {group} as a list, with a length for each field")
        for text in (self.delimiter, self.record_delimiter, self.null_text):
            self._size(text)
        for group, fields in self.groups.items():
            for number, field in enumerate(fields, 1):
                if why := self._fault(group, field):
                    raise ValueError(f"{group}, field {field.name or number}: {why}")
        return self

    def _size(self, text: str) -> int:
        try:
            return len(codecs.encode(text, self.encoding)) - len(codecs.encode("", self.encoding))
        except UnicodeError:
            raise ValueError(f"{text!r} cannot be written in {self.encoding}") from None

    def _fault(self, group: str, field: FileField) -> str | None:
        if group != "fields" and field.is_column and not self.reads:
            return 'give it a value, such as H or "#DATA_COUNT#", or the sum of a column'
        if group == "fields" and (field.sum or used_in(field.value or "")):
            return "a sum or a parameter belongs in the header or the trailer"
        if field.is_column and not field.name:
            return "give it the name of a column, or a value"
        if self.type != "fixed":
            return next((f"{idle} is for type: fixed" for idle in field.given("align", "fill")), None)
        if field.length is None:
            return "give its length in bytes"
        if field.fill in self.record_delimiter or self._size(field.fill) != self._size(" "):
            return f"the fill must be as wide as a space in {self.encoding}, and no part of the record_delimiter"
        return f"no text in {self.encoding} has {field.length} bytes" if field.length % self._size(" ") else None


_READING = ("skip_lines", "keep_empty_rows", "splitter")


class SourceFormat(Format):
    """A header's or a trailer's field with a name and no value is passed over."""

    reads: ClassVar[bool] = True
    settings: ClassVar[dict[str, tuple[str, ...]]] = _SETTINGS | {
        "csv": (*_TEXT, "delimiter", "null_text", *_READING),
        "delimited": (*_SETTINGS["delimited"], *_READING),
        "fixed": (*_TEXT, *_READING),
        "jsonl": (*_SETTINGS["jsonl"], "fields", "skip_lines", "splitter"),
    }

    skip_lines: int = Field(default=0, ge=0, le=10_000)
    """How many lines stand above the header or the first record."""
    keep_empty_rows: bool = False
    """Reads a record of empty fields as a row of NULLs."""
    splitter: HandlerName | None = None
    """A Python function that gets the open file and yields each record."""

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        unbroken = not (self.record_delimiter or self.splitter)
        if self.type in ("csv", "delimited") and not self.fields and (unbroken or not self.names_header):
            raise ValueError("list the fields, or write header: true for a file whose first line names them")
        if unbroken and self.skip_lines:
            raise ValueError("without a record_delimiter there are no lines to skip. Remove skip_lines")
        names = [str(field.name).casefold() for field in self.groups["fields"] if field.is_column]
        if self.fields and (not names or len(set(names)) < len(names)):
            raise ValueError("fields needs at least one column, and each name once")
        for field in self.groups["fields"]:
            if field.format:
                Pattern(field.format).regex  # noqa: B018
        return self
