"""Cuts a file into the texts of its records, in bounded memory."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.files.readers.reader import Damaged, ReadSettings, too_large
from ismstream.model.columns import shown, unless_hidden
from ismstream.model.errors import IsmError, Misconfigured
from ismstream.model.handlers import load_handler

Units = TypeVar("Units", bytes, list[str])
LINE_ENDS = ("\n", "\r\n")  # Either stands for any kind of line end.
ESCAPE = "If the backslash escapes it, set source.format.escape: '\\'."
_CHUNK = 2**20
_SPLIT_RECORDS = 1000
_ENCODING = "Set source.format.encoding to the file's, such as cp1252, cp949 or utf-16."


def decoded(file: IO[bytes], encoding: str) -> Iterator[str]:
    decoder, lines, data = codecs.getincrementaldecoder(encoding)(), 1, file.read(_CHUNK)
    marks = {"utf-8": (codecs.BOM_UTF8,), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
    for name, mark in marks.items():
        if data.startswith(mark) and not encoding.replace("32", "16").startswith(name):
            cause = f"it begins with the byte order mark of {name}, and the encoding is {encoding}"
            raise Damaged(cause, f"Set source.format.encoding: {name}.", place="line 1")
    mark_to_drop = "\ufeff"
    while True:
        try:
            text = decoder.decode(data, not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            wrong, line = error.object[error.start : error.end].hex(" "), lines + before.count("\n")
            last = shown(before[-30:].rpartition("\n")[2])
            cause = f"the bytes {unless_hidden(wrong)} after {last} are not {encoding} text"
            raise Damaged(cause, _ENCODING, place=f"line {line}") from None
        except UnicodeError as error:
            raise Damaged(f"it is not {encoding} text: {error}", _ENCODING, place=f"line {lines}") from None
        yield text.removeprefix(mark_to_drop)
        if not data:
            return
        lines, data, mark_to_drop = lines + text.count("\n"), file.read(_CHUNK), ""


def at_delimiter(texts: Iterable[str], delimiter: str, limit: int) -> Iterator[pa.Array]:
    """The last record needs no delimiter after it."""
    rest = ""
    for text in texts:
        records, rest = _cut(rest + text, delimiter)
        yield records
        if len(rest) > limit:
            raise too_large(limit, rest)
    if rest.strip("\r\n"):
        yield pa.array([rest.removesuffix("\r") if delimiter in LINE_ENDS else rest])


def _cut(text: str, delimiter: str) -> tuple[pa.Array, str]:
    if delimiter in LINE_ENDS:
        delimiter = "\n"
        if "\r" in text:
            half = "\r" * text.endswith("\r")  # of a CRLF, perhaps
            text = text.removesuffix(half).replace("\r\n", "\n").replace("\r", "\n") + half
    pieces = pc.split_pattern(pa.array([text]), delimiter).flatten()
    return pieces[:-1], pieces[-1].as_py()


def outside_quotes(texts: Iterable[str], delimiter: str, limit: int) -> Iterator[pa.Array]:
    """A CSV's records. A quote opens only at the start of a field, and a delimiter must follow its end."""
    sign, quoted = re.escape(delimiter), r'"(?:[^"]++|"")*+"'
    field = rf'(?:{quoted}|(?!")[^{sign}\r\n]*+)'
    record = rf"{field}(?:{sign}{field})*+(?:\r\n|\n|\r(?!\Z))"
    whole, anything = re.compile(record), re.compile(rf"{record}|(?s:.+)")
    broken = re.compile(rf"((?:{field}{sign})*+)({quoted}[^{sign}\r\n]+)")
    rest = ""
    for text in chain(texts, [None]):
        if text is None and not rest:
            return
        text = rest + ("\n" if text is None else text)
        if '"' in text:
            found = anything.findall(text)
            rest = "" if whole.fullmatch(found[-1]) else found.pop()
            yield pc.utf8_rtrim(pa.array(found, pa.string()), "\r\n")
        else:
            records, rest = _cut(text, "\n")
            yield records
        if wrong := broken.match(rest):
            raise Damaged(
                f"field {len(re.findall(field + sign, wrong[1])) + 1}: text follows the closing quote in "
                f"{shown(wrong[2][:100])}",
                ESCAPE
                if '\\"' in wrong[2]
                else "Close each quote where its field ends, and double one inside a field.",
            )
        if len(rest) > limit:
            raise too_large(limit, rest)
    if rest:
        raise Damaged(f"a quote in {shown(rest[:100])} is not closed", "Close it, or double a quote inside a field.")


def by_count(
    pieces: Iterable[Units], rest: Units, sizes: tuple[int, int, int], unit: str, endings: Iterable[Units] = ()
) -> Iterator[list[Units]]:
    """Records of bytes or of fields, where nothing stands between them. `sizes`: header, record and trailer."""
    head, body, tail = sizes
    endings = list(endings)  # that an editor may have added
    held = tail + max(map(len, endings), default=0)

    def records(count: int) -> list[Units]:
        return [rest[start : start + body] for start in range(0, count * body, body)]

    for piece in pieces:
        rest = rest + piece
        if head and len(rest) >= head:
            yield [rest[:head]]
            rest, head = rest[head:], 0
        if not head and (count := (len(rest) - held) // body) > 0:
            yield records(count)
            rest = rest[count * body :]
    for ending in endings:
        if (len(rest) < tail or (len(rest) - tail) % body) and rest[-len(ending) :] == ending:
            rest = rest[: -len(ending)]
    count, left = divmod(len(rest) - tail, body)
    if rest and (head or count < 0 or left):
        raise Damaged(f"the file ends {left or len(rest)} {unit} into a record of {head or body}")
    yield records(count) + [rest[count * body :]] * bool(tail and rest)


def by_handler(
    file: IO[bytes], name: str, encoding: str, settings: ReadSettings, record_type: pa.DataType
) -> Iterator[pa.Array]:
    split: Callable[[IO[bytes]], Any] = load_handler(name, settings.folder)

    def texts() -> Iterator[str | bytes]:
        for record in split(file):
            if not isinstance(record, str | bytes):
                raise Misconfigured(f"the splitter {name} gave {shown(record)}", "It must yield bytes or text.")
            if len(record) > settings.record_limit:
                raise too_large(settings.record_limit, str(record[:100]))
            if record_type == pa.binary():
                yield record.encode(encoding) if isinstance(record, str) else record
            else:
                yield record if isinstance(record, str) else record.decode(encoding)

    records = texts()
    try:
        while some := list(islice(records, _SPLIT_RECORDS)):
            yield pa.array(some, record_type)
    except IsmError:
        raise
    except (Exception, SystemExit) as error:
        raise Damaged(f"from here on, the splitter {name} raised {type(error).__name__}: {error}") from error
