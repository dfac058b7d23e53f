"""SQL as a row of words, which is enough to tell what DDL does without knowing its whole grammar."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TOKENS = {
    escapes: re.compile(
        r"\s+|/\*M?!\d*|/\*.*?\*/|\*/|(?:--\s|#)[^\n]*"
        rf"""|(`(?:[^`]|``)*+`|'(?:{inside}'']|'')*+'|"(?:{inside}""]|"")*+"|[\w$\x80-\uffff]+|.)""",
        re.DOTALL,
    )
    for escapes, inside in ((True, r"\\.|[^\\"), (False, "[^"))
}


class Word(NamedTuple):
    text: str  # as it was written
    key: str  # in upper case, or empty if it is quoted

    @property
    def name(self) -> str:
        return self.text if self.key else self.text[1:-1].replace(self.text[0] * 2, self.text[0])


def words_of(sql: str, *, escapes: bool = True) -> Iterator[Word]:
    for found in _TOKENS[escapes].finditer(sql):
        if text := found[1]:
            yield Word(text, "" if text[0] in "`'\"" else text.upper())


class Words:
    """A cursor. Past the end it gives empty words."""

    def __init__(self, words: Sequence[Word]) -> None:
        self._words = words
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._words)

    @property
    def key(self) -> str:
        return self._words[self._at].key if self else ""

    @property
    def rest(self) -> Sequence[Word]:
        return self._words[self._at :]

    def has(self, *keys: str) -> bool:
        """Whether any of these is still to come."""
        return any(word.key in keys for word in self.rest)

    def take(self, *phrases: str) -> bool:
        """Passes over each of these that comes next, in their order. Returns whether any did."""
        before = self._at
        for keys in map(str.split, phrases):
            if [word.key for word in self._words[self._at : self._at + len(keys)]] == keys:
                self._at += len(keys)
        return self._at > before

    def past(self, key: str) -> bool:
        while self and not self.take(key):
            self._at += 1
        return bool(self)

    def name(self) -> str:
        self._at += 1
        return self._words[self._at - 1].name if self._at <= len(self._words) else ""

    def table(self, schema: str) -> tuple[str, str]:
        first = self.name()
        return (first, self.name()) if self.take(".") else (schema, first)

    def items(self) -> list["Words"]:
        """Separated by commas: those in the parentheses that open here, or else all that are left."""
        is_enclosed, depth, found = self.take("("), 0, [list[Word]()]
        for word in self.rest:
            self._at += 1
            depth += (word.key == "(") - (word.key == ")")
            if depth < 0 and is_enclosed:
                break
            found.append([]) if word.key == "," and not depth else found[-1].append(word)
        return [Words(item) for item in found if item]
