"""Reads the keys of records: as columns where they have fields or one is named for them, and as text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ismstream.databases.values.text import as_text
from ismstream.kafka.records.decoder import Decoder, Piece
from ismstream.kafka.records.fields import Struct
from ismstream.kafka.records.values import Reasons, as_json, typed
from ismstream.producers.sources.topic.columns import has_fields


def readable(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"\\x{data.hex()}"


class Keys:
    """Of the records at some places. `texts` has each that is one value, and `pieces` those that have fields."""

    def __init__(self, decoder: Decoder, keys: Sequence[bytes | None], form: str) -> None:
        self.texts: list[str | None] = [None] * len(keys)
        self.pieces: list[Piece] = []
        self.names: list[tuple[str, ...]] = [()] * len(keys)  # of each one's fields
        self.problems: Reasons = {}
        decoded = decoder.decode(keys if form == "auto" else ())
        is_read = np.zeros(len(keys), np.bool_)
        for piece in decoded.pieces:
            self._add(piece, keys)
            is_read[piece.places] = True
        is_read[list(decoded.problems)] = False
        for place in np.flatnonzero(~is_read).tolist():
            self.names[place], self.texts[place] = (), None
            if (key := keys[place]) is None:
                continue
            if form == "integer" and len(key) in (1, 2, 4, 8):
                self.texts[place] = str(int.from_bytes(key, signed=True))
            elif form == "integer":
                self.problems[place] = f"its key has {len(key)} bytes, and so is no integer"
            elif form == "auto" and key[:1] in (b"\0", b"\xc3") and key[:2] < b"\xc3\x02":
                self.problems[place] = f"its key cannot be read: {decoded.problems[place]}. Set source.key_format"
            else:
                self.texts[place] = readable(key)

    def _add(self, piece: Piece, keys: Sequence[bytes | None]) -> None:
        places, is_struct = piece.places.tolist(), has_fields(piece)
        self.pieces += [piece] * bool(is_struct.any())
        if isinstance(piece.values, Struct):
            names = tuple(field.name for field in piece.field.fields)
            for place in piece.places[is_struct].tolist():
                self.names[place] = names
        elif piece.has_schema:
            for place, text in zip(places, as_text(typed(piece.field, piece.values, {})[1]).to_pylist(), strict=True):
                self.texts[place] = text
        else:
            for place, value in zip(places, piece.values, strict=True):
                if type(value) is dict:
                    self.names[place] = tuple(value)
                elif isinstance(value, str) or not (keys[place] or b"").startswith((b"{", b"\0")):
                    # A text such as 1.50 or null is that text, and not what it would mean in JSON.
                    self.texts[place] = value if isinstance(value, str) else readable(keys[place] or b"")
                elif value is not None:
                    self.texts[place] = as_json(value).decode()

    def as_column(self) -> pa.Array:
        """One with fields is JSON."""
        texts = list(self.texts)
        for piece in self.pieces:
            for place, text in zip(
                piece.places.tolist(), typed(piece.field, piece.values, {})[1].to_pylist(), strict=True
            ):
                texts[place] = text if self.names[place] else texts[place]
        return pa.array(texts, pa.string())
