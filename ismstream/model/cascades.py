"""Foreign keys that delete or update rows when their parent changes, and the chains that they form."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

Name = tuple[str, str]  # a table's schema and name
Action = Literal["cascade", "set null", ""]


class Reference(NamedTuple):
    """A foreign key with at least one action."""

    name: str
    table: Name
    columns: tuple[str, ...]
    parent: Name
    parent_columns: tuple[str, ...]
    on_delete: Action
    on_update: Action
    ignores_case: bool = False  # when it matches texts
    ignores_final_spaces: bool = False
    feeds: str = ""  # a virtual column that is computed from its columns

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Reference":
        return cls._make(tuple(one) if isinstance(one, list) else one for one in stored)

    def after(self, changed: Collection[str]) -> "Step | None":
        """What an update of these columns of a parent does, or with none its deletion."""
        hit = tuple(own for own, theirs in zip(self.columns, self.parent_columns, strict=True) if theirs in changed)
        action = (self.on_update if hit else "") if changed else self.on_delete
        return Step(self, self.columns if action == "set null" else hit) if action else None

    @property
    def steps(self) -> list["Step"]:
        return [step for step in (self.after(()), self.after(self.parent_columns)) if step]


class Step(NamedTuple):
    """What a foreign key does to the rows of its own table."""

    reference: Reference
    sets: tuple[str, ...]  # the columns that it updates. Without any, it deletes.

    def onward(self, references: Iterable[Reference]) -> Iterator["Step"]:
        following = (one.after(self.sets) for one in references if one.parent == self.reference.table)
        return filter(None, following)


def reached(steps: Iterable[Step], references: Sequence[Reference]) -> list[Step]:
    """These, and all that they can lead to."""
    found = list(steps)
    for step in found:  # It grows meanwhile.
        found += [one for one in step.onward(references) if one not in found]
    return found
