"""The `format` of a file or of a topic's records."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from ismstream.config.fields import FileField, RecordKind, check_kinds
from ismstream.config.values import AnyCase, Encoding, HandlerName, Name, Section, Text
from ismstream.model.columns import match_name
from ismstream.model.dates import Pattern
from ismstream.model.parameters import used_in
from ismstream.model.suffixes import compression_of, format_suffix, looks_encrypted

_NUMBERS = ("decimal_separator", "thousands_separator")
_TEXT = ("encoding", "record_delimiter", "fields", "records", "header", "trailer", "compression", *_NUMBERS)
_SETTINGS = {
    "csv": (*_TEXT, "delimiter", "null_text", "escape", "escape_formulas"),
    "delimited": (*_TEXT, "delimiter", "null_text", "escape"),
    "fixed": _TEXT,
    "jsonl": ("encoding", "compression"),
    "avro": ("compression",),
    "parquet": ("compression",),
    "json": (),
    "raw": (),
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


def _header(value: Any) -> Any:
    """`true` is the columns' names, which is an empty group here."""
    if isinstance(value, list):
        return value or None
    return [] if TypeAdapter(bool).validate_python(value) else None


class Format(Section):
    settings: ClassVar[dict[str, tuple[str, ...]]] = _SETTINGS
    suffixes: ClassVar[dict[str, dict[str, str]]] = _BY_SUFFIX
    reads: ClassVar[bool] = False

    type: Annotated[Literal["csv", "delimited", "fixed", "jsonl", "avro", "parquet", "json", "raw"], AnyCase]
    """The kind of file or record. `json` and `raw` are for topics."""
    encoding: Encoding = "utf-8"
    """The text's encoding, by any name that Python knows."""
    compression: Annotated[Literal["none", "gzip", "zip"], AnyCase] | None = None
    """Compresses the file. A name that ends in `.gz` or `.zip` turns it on too."""
    delimiter: Annotated[Delimiter, Field(min_length=1)] = ","
    """What stands between two fields."""
    record_delimiter: Annotated[Delimiter, BeforeValidator(lambda value: value or "")] = "\n"
    """What stands after each record."""
    null_text: str = ""
    """The text that stands for NULL, if not an empty field."""
    escape: str | None = Field(default=None, min_length=1, max_length=1)
    """The character, usually a backslash, that makes the next one part of the value."""
    decimal_separator: Literal[".", ","] = "."
    """What stands before a number's fraction."""
    thousands_separator: Literal[".", ",", " ", "'"] | None = None
    """What stands between the groups of a number's digits."""
    escape_formulas: bool = False
    """Puts `'` before a CSV text that a spreadsheet would run as a formula."""
    fields: list[FileField] | None = Field(default=None, min_length=1)
    """The fields of a record, in order. Without it, every column."""
    records: dict[Name, RecordKind] | None = Field(default=None, min_length=1, max_length=100)
    """In place of `fields`: several kinds of record, each under a name of your choice."""
    header: Annotated[list[FileField] | None, BeforeValidator(_header)] = None
    """`true` for the columns' names, `false` for no header, or the fields of a first record."""
    trailer: list[FileField] | None = Field(default=None, min_length=1)
    """The fields of a last record, such as a count and a sum."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"type": value}

    @classmethod
    def by_suffix(cls, name: str) -> Self | None:
        settings = cls.suffixes.get(format_suffix(name))
        return None if settings is None else cls.model_validate(settings)

    @classmethod
    def for_file(cls, name: str, given: Self | None) -> Self:
        """What the given format leaves open, the name's suffix decides."""
        layout = given or cls.by_suffix(name)
        if layout is None and looks_encrypted(name):
            raise ValueError("its name says that it is encrypted. Add pgp, with the keys")
        if layout is None:
            raise ValueError("give the file a format, such as format: csv")
        if layout.type == "raw":
            raise ValueError("raw is a format for topics. Write format: delimited, with one column")
        if layout.type == "json" and not cls.reads:
            raise ValueError("a file holds JSON as one object a line. Write format: jsonl")
        compression = layout.compression is None and compression_of(name)
        return layout.model_copy(update={"compression": compression}) if compression else layout

    def check_writable(self) -> None:
        if self.type not in _SETTINGS:
            raise ValueError(f"the source's format, {self.type}, is not written. Give the sink a format")
        if any(field.is_column for field in self.groups["header"] + self.groups["trailer"]):
            raise ValueError("the source's header or trailer has a field without a value. Give the sink a format")

    def check_append(self) -> None:
        remedy = "Give each file a name of its own"
        if self.type == "parquet":
            raise ValueError(f"nothing can be appended to a Parquet file. {remedy}")
        if self.compression == "zip" or self.records:
            raise ValueError(f"nothing can be appended to a zip file, or to one with `records`. {remedy}")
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
        return self.header == [] if self.given("header") else self.type in ("csv", "xlsx") and not self.records

    @property
    def groups(self) -> dict[str, list[FileField]]:
        """With `records`, the fields are those of all kinds."""
        fields = self.fields or [field for kind in (self.records or {}).values() for field in kind.fields]
        return {"header": self.header or [], "fields": fields, "trailer": self.trailer or []}

    @property
    def totals(self) -> list[FileField]:
        """The fields that hold a sum, or the count of one kind of record."""
        fields = self.groups["header"] + self.groups["trailer"]
        return list({field.total_name: field for field in fields if field.total_name}.values())

    @property
    def shape(self) -> dict[str, Any]:
        """What a job's file must keep from its first record on. Totals are written at the end, and may change.

        Its hash is stored, so a key that a release lacked counts only where it is given.
        """

        def dumped(section: Section, keys: set[str], later: set[str]) -> dict[str, Any]:
            return section.model_dump(include=keys - (later - section.model_fields_set))

        keys = set(Format.model_fields) - {"trailer", *["header"] * self.has_totals_first}
        kept = dumped(self, keys, {"escape", "records", *_NUMBERS})
        for group in (group for group in ("fields", "header") if kept.get(group)):
            later = {"record", "signed", "null_text"}
            kept[group] = [dumped(field, set(FileField.model_fields), later) for field in self.groups[group]]
        return kept

    @property
    def has_packed(self) -> bool:
        return any(field.type == "packed" for group in self.groups.values() for field in group)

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
        if self.decimal_separator == self.thousands_separator:
            raise ValueError("decimal_separator and thousands_separator are the same. Give both")
        if self.escape and (self.escape.isalnum() or self.escape in self.delimiter + self.record_delimiter + '"'):
            raise ValueError("escape is a letter, a digit, a quote or a part of a delimiter. Write escape: '\\'")
        if self.records:
            self._check_records(self.records)
        if self.type == "fixed" and (not self.groups["fields"] or self.names_header):
            group = "header" if self.groups["fields"] else "fields"
            raise ValueError(f"type: fixed needs {group} as a list, with a length for each field")
        for text in (self.delimiter, self.record_delimiter, self.null_text):
            self._size(text)
        for group, fields in self.groups.items():
            for number, field in enumerate(fields, 1):
                if why := self._fault(group, field):
                    raise ValueError(f"{group}, field {field.name or number}: {why}")
        return self

    def _check_records(self, kinds: dict[str, RecordKind]) -> None:
        if self.fields or self.names_header:
            raise ValueError("each kind of record lists its own fields. Remove fields and header: true")
        if self.type == "delimited" and not self.record_delimiter:
            raise ValueError("delimited records of several kinds need a record_delimiter")
        check_kinds(kinds)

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
        if field.record and field.record not in (self.records or ()):
            return f"records has no kind {field.record}"
        summed = [kind.fields for name, kind in (self.records or {}).items() if field.record in (None, name)]
        if field.sum and summed and not any(match_name(field.sum, [one.name or "" for one in own]) for own in summed):
            return f"no such record has a field {field.sum}"
        if field.is_coded and (self.type != "fixed" or self._size(" ") > 1):
            return f"{field.type} is for type: fixed, in an encoding whose digits have one byte"
        if self.type != "fixed":
            return next((f"{idle} is for type: fixed" for idle in field.given("align", "fill")), None)
        if field.length is None:
            return "give its length in bytes"
        if field.fill in self.record_delimiter or self._size(field.fill) != self._size(" "):
            return f"the fill must be as wide as a space in {self.encoding}, and no part of the record_delimiter"
        return f"no text in {self.encoding} has {field.length} bytes" if field.length % self._size(" ") else None


_READING = ("skip_lines", "keep_empty_rows", "splitter", "member")


class SourceFormat(Format):
    """A header's field with a name and no value is a parameter of the rows. A trailer's is passed over."""

    reads: ClassVar[bool] = True
    settings: ClassVar[dict[str, tuple[str, ...]]] = _SETTINGS | {
        "csv": (*_TEXT, "delimiter", "null_text", "escape", *_READING),
        "delimited": (*_SETTINGS["delimited"], *_READING),
        "fixed": (*_TEXT, *_READING),
        **dict.fromkeys(("jsonl", "json"), (*_SETTINGS["jsonl"], "fields", "skip_lines", "splitter", "member")),
        **dict.fromkeys(("avro", "parquet"), ("compression", "member")),
        "xlsx": ("sheet", "fields", "header", "skip_lines", "keep_empty_rows", "compression", "member"),
    }
    suffixes: ClassVar[dict[str, dict[str, str]]] = _BY_SUFFIX | {"json": {"type": "json"}, "xlsx": {"type": "xlsx"}}

    type: Annotated[  # type: ignore[assignment]
        Literal["csv", "delimited", "fixed", "jsonl", "avro", "parquet", "json", "xlsx"], AnyCase
    ]
    """The kind of file."""
    sheet: Text | None = None
    """The sheet of an Excel workbook that has several."""
    member: Text | None = None
    """Which files of a zip archive are read, with `*` and `?`. Without it, all."""

    skip_lines: int = Field(default=0, ge=0, le=10_000)
    """How many lines stand above the header or the first record."""
    keep_empty_rows: bool = False
    """Reads a record of empty fields as a row of NULLs."""
    splitter: HandlerName | None = None
    """A Python function that gets the open file and yields each record."""

    @property
    def header_names(self) -> set[str]:
        return {str(field.name).upper() for field in self.groups["header"] if field.is_column}

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        unbroken = not (self.record_delimiter or self.splitter)
        is_separated = self.type in ("csv", "delimited", "xlsx")
        if is_separated and not self.groups["fields"] and (unbroken or not self.names_header):
            raise ValueError("list the fields, or write header: true for a file whose first line names them")
        if (unbroken or self.has_packed) and self.skip_lines:
            raise ValueError(
                "with packed fields or without a record_delimiter there are no lines to skip. Remove skip_lines"
            )
        names = [str(field.name).casefold() for field in self.groups["fields"] if field.is_column]
        if self.fields and (not names or len(set(names)) < len(names)):
            raise ValueError("fields needs at least one column, and each name once")
        for field in self.groups["fields"] + [field for field in self.groups["header"] if field.is_column]:
            if field.format:
                Pattern(field.format).regex  # noqa: B018
        return self
