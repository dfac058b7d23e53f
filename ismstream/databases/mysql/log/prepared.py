"""XA transactions, whose rows are logged when they are prepared and count only where they commit."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from ismstream.databases.mysql.log.dump import Dump, NotInLog
from ismstream.databases.mysql.log.events import Begin, End, Parser, Part, Rows, Text, Xa, Xid
from ismstream.databases.mysql.log.server import FILE_SHIFT, FIRST_EVENT, BinaryLog, Place
from ismstream.model.cascades import Name

_HELD_BYTES, _HELD_COUNT = 2**18, 256  # Beyond these, a transaction is read again at its commit.


class Prepared:
    """Nothing of it is stored. One that was prepared before the stream began is searched for in the log."""

    def __init__(self, log: Callable[[], BinaryLog], dump: Dump, is_wanted: Callable[[Name], bool]) -> None:
        self._log = log
        self._timeline = dump.log.timeline
        self._is_wanted = is_wanted
        self._found: dict[Xid | None, list[Part] | int] = {}  # its parts, or the LSN at which they begin

    def hold(self, begin: Begin, parts: Iterator[Part | None]) -> Iterator[None]:
        """Takes the parts after XA START, up to the PREPARE."""
        held, size = list[Part](), 0
        for part in parts:
            if part is None:
                yield None
            elif isinstance(part, Xa):
                is_kept = size <= _HELD_BYTES and len(self._found) < _HELD_COUNT
                self._found[part.xid] = held if is_kept else begin.lsn
                return
            elif size <= _HELD_BYTES:
                held.append(part)
                size += len(part.images or b"") if isinstance(part, Rows) else 100

    def settle(self, ending: Xa, lsn: int) -> Iterator[Part | None]:
        found = self._found.pop(ending.xid, None)
        if ending.verb == "ROLLBACK":
            return
        if isinstance(found, list):
            yield from found
            return
        with closing(self._from(found or self._search(ending.xid, lsn), self._is_wanted)) as parts:
            for part in parts:
                if isinstance(part, Xa) and part.verb == "PREPARE":
                    return
                yield from [part] if part is None or isinstance(part, Rows | Text) else ()

    def _from(self, lsn: int, is_wanted: Callable[[Name], bool]) -> Generator[Part | None]:
        with closing(Dump(self._log(), self._timeline, Place(lsn))) as dump:
            yield from Parser(dump, is_wanted)

    def _search(self, xid: Xid | None, before: int) -> int:
        for end in reversed(self._log().files().values()):
            start, began, undecided = end >> FILE_SHIFT << FILE_SHIFT | FIRST_EVENT, 0, dict[Xid | None, int]()
            with closing(self._from(start, lambda _: False)) as parts:
                for part in parts if start < before else ():
                    if isinstance(part, Begin | End) and part.lsn >= min(end, before):
                        break
                    began = part.lsn if isinstance(part, Begin) else began
                    if isinstance(part, Xa):
                        undecided.pop(part.xid, None)
                        undecided |= {part.xid: began} if part.verb == "PREPARE" else {}
            found = undecided.pop(xid, None)
            self._found = {**undecided, **self._found}  # so that one search will do for all
            if found:
                return found
        raise NotInLog("an XA transaction has committed whose rows were in a file that is gone")
