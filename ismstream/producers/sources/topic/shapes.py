"""Keeps what is known about each topic's records, in the versions of the schema history."""

from functools import cached_property

from ismstream.producers.source import SourceContext
from ismstream.producers.sources.topic.position import Shape
from ismstream.state.records import Position, Task
from ismstream.state.store import State

_KEPT = 1000  # versions, by which earlier blocks can be read again


class Shapes:
    """Without the task's lease it only reads."""

    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._last: tuple[int, dict[str, Shape] | None] = (0, {})

    @cached_property
    def _task(self) -> Task | None:
        if holder := self._context.holder:
            return holder.task
        with State(self._context.project.settings) as state:
            return state.existing_tasks().get(self._context.name)

    @property
    def position(self) -> Position | None:
        return self._task.position if self._task else None

    def _find(self, version: int) -> dict[str, Shape] | None:
        if version and version != self._last[0] and self._task:
            if holder := self._context.holder:
                stored = holder.state.history.get(self._task.id, version)
            else:
                with State(self._context.project.settings) as state:
                    stored = state.history.get(self._task.id, version)
            self._last = (version, stored and {topic: Shape.from_json(one) for topic, one in stored.items()})
        return self._last[1] if version else {}

    def has(self, version: int) -> bool:
        return self._find(version) is not None

    def get(self, version: int) -> dict[str, Shape]:
        return self._find(version) or {}

    def put(self, position: Position, version: int, topic: str, shape: Shape) -> int:
        """Returns the version that has it."""
        if (shapes := self.get(version)).get(topic) == shape or (holder := self._context.holder) is None:
            return version
        holder.check(position)
        shapes = shapes | {topic: shape}
        stored = {name: one.to_json() for name, one in shapes.items()}
        holder.state.history.put(holder.task.id, holder.owner, version + 1, stored)
        holder.state.history.prune(holder.task.id, version - _KEPT)
        self._last = (version + 1, shapes)
        return version + 1
