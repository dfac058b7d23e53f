"""Lists, replays and discards dead letters."""

from dataclasses import dataclass
from itertools import islice

from pydantic import Field

from ismstream.console.api.endpoints import PATIENCE, Arguments, Call, Done, done, get, post
from ismstream.operations.dead_letters import DeadLetters, Narrowing, ShownLetter

_PAGE_CHARACTERS = 4_000_000


class LetterListing(Arguments):
    limit: int = Field(default=100, ge=1, le=10_000)
    after: int = Field(default=0, ge=0)
    search: str | None = None


class Chosen(Arguments):
    """Without `ids`, all that match `search` up to the id `upto`. More than `count` are refused."""

    ids: list[int] | None = Field(default=None, min_length=1)
    search: str | None = None
    upto: int | None = Field(default=None, ge=1)
    count: int | None = Field(default=None, ge=0)

    def among(self, call: Call) -> DeadLetters:
        return call.letters(self.ids or [], Narrowing(self.search, self.upto, self.count))


class Replay(Chosen):
    from_source: bool = False
    wait: bool = False


@dataclass(frozen=True)
class LetterPage:
    dead_letters: list[ShownLetter]
    total: int  # that match
    earlier: int  # those of them before this page
    waiting: int  # those of them that are not being replayed yet
    last_id: int


@get("/services/{name}/dead-letters")
def dead_letters(call: Call, given: LetterListing) -> LetterPage:
    """The dead letters that wait, the oldest first, after the id `after`."""
    ids = call.letters([], Narrowing(given.search)).ids()
    shown, size = list[ShownLetter](), 0
    for letter in islice(
        call.letters([], Narrowing(given.search, max(ids, default=None))).shown(given.after), given.limit
    ):
        shown.append(letter)
        if (size := size + len(str(letter.row))) > _PAGE_CHARACTERS and call.is_console:
            break
    return LetterPage(shown, len(ids), sum(one <= given.after for one in ids), sum(ids.values()), max(ids, default=0))


@post("/services/{name}/dead-letters/replay")
def replay(call: Call, given: Replay) -> Done:
    """Send dead letters through the present mapping again. With `wait`, say how that has gone if it takes seconds."""
    count = (letters := given.among(call)).replay(call.caller, from_source=given.from_source)
    outcome = letters.outcome_of_replay(PATIENCE) if given.wait else None
    return done(call, lambda: outcome or f"Dead letters to be replayed: {count}")


@post("/services/{name}/dead-letters/discard")
def discard(call: Call, given: Chosen) -> Done:
    """Give dead letters up."""
    letters = given.among(call)
    return done(call, lambda: f"Dead letters discarded: {letters.discard(call.caller, letters.waiting())}")
