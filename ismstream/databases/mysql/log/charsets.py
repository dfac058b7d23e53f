"""Text in the server's character sets. Python's codecs differ from them in places, so the server is asked."""

import codecs
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.mysql.session import MySqlSession
from ismstream.model.errors import Misconfigured

_ASKED_VALUES, _ASKED_BYTES = 500, 2**18
_ASCII = bytes(range(128))


class Charsets:
    def __init__(self, session: Callable[[], MySqlSession]) -> None:
        self._session = session
        self._collations: dict[int, tuple[str, str, int]] = {}
        self._letters: dict[str, str] = {}

    def collation(self, number: int) -> tuple[str, str, int]:
        """Its name, its character set, and the most bytes of a character."""
        if not self._collations:
            session = self._session()
            name, listed = "collation_name", "collations"
            if session.is_mariadb and session.version >= (10, 10):  # Only this view numbers its newer collations.
                name, listed = "full_collation_name", "collation_character_set_applicability"
            sets = "information_schema.character_sets using (character_set_name)"
            found = session.rows(
                f"select id, {name}, character_set_name, maxlen from information_schema.{listed} join {sets}"
            )
            self._collations = {number: (name, charset, longest) for number, name, charset, longest in found}
        return self._collations[number]

    def decode(self, array: pa.Array, collation: int) -> pa.Array:
        _, charset, longest = self.collation(collation)
        form = f"convert(x'{{}}' using {charset})"
        if charset.startswith("utf8") or charset == "binary":
            try:
                return array.cast(pa.string())
            except pa.ArrowInvalid:
                raise Misconfigured("a text in the log is not valid UTF-8") from None
        if charset not in self._letters:
            sample = bytes(range(256)) if longest == 1 else _ASCII
            self._letters[charset] = self.spelled_by_server(pa.array([sample]), form)[0].as_py() or ""
        letters, text = self._letters[charset], array.view(pa.string())
        is_plain = pc.and_(pc.string_is_ascii(text), letters.startswith(_ASCII.decode())).fill_null(True)
        if not is_plain.false_count:
            return text
        others = array.filter(pc.invert(is_plain))
        if longest == 1:
            decoded = pa.array([codecs.charmap_decode(one, "strict", letters)[0] for one in others.to_pylist()])
        else:
            decoded = self.spelled_by_server(others, form)
        return pc.replace_with_mask(text, pc.invert(is_plain), decoded)

    def spelled_by_server(self, array: pa.Array, form: str) -> pa.Array:
        """`form` is SQL with a place for each value in hexadecimal."""
        encoded, texts = array.dictionary_encode(), list[str]()
        values = [f"convert({form.format(value.hex())} using utf8mb4)" for value in encoded.dictionary.to_pylist()]
        while len(texts) < len(values):
            asked, size = list[str](), 0
            for value in values[len(texts) : len(texts) + _ASKED_VALUES]:
                if asked and (size := size + len(value)) > _ASKED_BYTES:
                    break
                asked.append(value)
            texts += self._session().rows(f"select {', '.join(asked)}")[0]
        return pa.array(texts, pa.string()).take(encoded.indices)
