"""Text in a file's encoding. A character that would not be read back as itself is refused."""

from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import shown

_ASCII = bytes(range(128))
_SPELLED_OUT = b"\xa4\xd4"  # In euc_kr, Python writes a syllable that it lacks as this filler and three letters.


class Charset:
    def __init__(self, name: str) -> None:
        self.name = name
        self.mark = "".encode(name)  # the byte order mark, which begins a file and no value
        self.is_utf8 = name in ("utf-8", "utf-8-sig")

    @cached_property
    def _extends_ascii(self) -> bool:
        with suppress(ValueError):
            return self.encode(_ASCII.decode()) == _ASCII
        return False

    @cached_property
    def is_ebcdic(self) -> bool:
        return self._exactly(" 0") == b"\x40\xf0"

    @cached_property
    def _translations(self) -> tuple[bytes, bytes]:
        """From ASCII to an EBCDIC code page, and back. What the other side lacks becomes 0xFF."""
        pairs = {byte: own[0] for byte in _ASCII if (own := self._exactly(chr(byte)))}
        back = {own: byte for byte, own in pairs.items()}
        return bytes(pairs.get(at, 0xFF) for at in range(256)), bytes(back.get(at, 0xFF) for at in range(256))

    def _translated(self, values: pa.Array, direction: int) -> pa.Array | None:
        """All values at once, if they are ASCII's characters in EBCDIC."""
        if not self.is_ebcdic:
            return None
        valid, offsets, data = (values := pa.concat_arrays([values])).buffers()
        data = bytes(data or b"").translate(self._translations[direction])
        if 0xFF in data:
            return None
        return pa.Array.from_buffers(pa.binary(), len(values), [valid, offsets, pa.py_buffer(data)])

    def encode(self, text: str) -> bytes:
        """Raises ValueError with the reason."""
        if (data := self._exactly(text)) is None:
            lacking = next((sign for sign in text if self._exactly(sign) is None), text)
            raise ValueError(f"holds {shown(lacking)}, which {self.name} cannot store")
        return data

    def _exactly(self, text: str) -> bytes | None:
        try:
            data = text.encode(self.name)
            exact = data.decode(self.name) == text
        except UnicodeError:
            return None
        if self.name == "euc_kr" and _SPELLED_OUT in data:
            exact &= len(data) == sum(1 if sign < "\x80" else 2 for sign in text)
        return data[len(self.mark) :] if exact else None

    def column(self, texts: pa.Array, reasons: dict[int, str]) -> pa.Array:
        """As bytes. A value that is refused becomes NULL, and its reason is added."""
        if self.is_utf8 or (self._extends_ascii and pc.all(pc.string_is_ascii(texts)).as_py() is not False):
            return texts.cast(pa.binary())
        if (translated := self._translated(texts, 0)) is not None:
            return translated
        distinct = texts.dictionary_encode()
        values, refused = distinct.dictionary.to_pylist(), {}
        for at, text in enumerate(values):
            try:
                values[at] = self.encode(text)
            except ValueError as error:
                values[at], refused[at] = None, f"the value {shown(text)} {error}"
        if refused:
            found = {row: refused[at] for row, at in enumerate(distinct.indices.to_pylist()) if at in refused}
            reasons.update(found | reasons)
        return pa.array(values, pa.binary()).take(distinct.indices)

    def texts(self, data: pa.Array) -> pa.Array:
        """Raises UnicodeDecodeError."""
        with suppress(pa.ArrowInvalid):
            texts = data.cast(pa.string())
            if self.is_utf8 or (self._extends_ascii and pc.all(pc.string_is_ascii(texts)).as_py() is not False):
                return texts
        if (translated := self._translated(data, 1)) is not None:
            return translated.cast(pa.string())
        distinct = data.dictionary_encode()
        values = [(self.mark + value).decode(self.name) for value in distinct.dictionary.to_pylist()]
        return pa.array(values, pa.string()).take(distinct.indices)

    def cut(self, text: str, size: int) -> str:
        """The most whole characters that fit into `size` bytes."""
        low, high = 0, min(len(text), size)
        while low < high:
            middle = (low + high + 1) // 2
            fits = len(text[:middle].encode(self.name, "replace")) - len(self.mark) <= size
            low, high = (middle, high) if fits else (low, middle - 1)
        return text[:low]
