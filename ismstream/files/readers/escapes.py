"""A format's `escape`. An escaped character is hidden while records and fields are split, and then put back."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.format import SourceFormat
from ismstream.files.readers.reader import Damaged

_HIDDEN = "\ufdd0"  # Unicode keeps it for a program's own use. The character's number follows, in six digits.
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "b": "\b", "f": "\f", "v": "\v", "Z": "\x1a"}


def hidden(texts: Iterator[str], layout: SourceFormat) -> Iterator[str]:
    escape = str(layout.escape)
    escaped, held = re.compile(rf"{re.escape(escape)}(.)|{_HIDDEN}", re.DOTALL), ""

    def hide(found: re.Match[str]) -> str:
        if layout.null_text.startswith(found[0]):
            return found[0]
        return f"{_HIDDEN}{ord(_CONTROLS.get(found[1], found[1]) or _HIDDEN):06x}"

    for text in texts:
        text = held + text
        held = escape * ((len(text) - len(text.rstrip(escape))) % 2)
        yield escaped.sub(hide, text.removesuffix(held))
    if held:
        raise Damaged(f"the file ends with the escape {escape}", "It may be cut short. Have it sent again.")


def restored(text: str) -> str:
    return re.sub(rf"{_HIDDEN}(.{{6}})", lambda found: chr(int(found[1], 16)), text)


def restored_column(texts: pa.Array) -> pa.Array:
    mask = pc.match_substring(texts, _HIDDEN).fill_null(False)
    if not mask.true_count:
        return texts
    return pc.replace_with_mask(texts, mask, pa.array(map(restored, texts.filter(mask).to_pylist())))
