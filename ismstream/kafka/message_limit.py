"""How large a message a topic takes, so that a larger block travels in parts."""

from collections.abc import Callable

from ismstream.kafka.topics import Topics, message_limit_in
from ismstream.model.block import ENVELOPE_SIZE, Block

_ALWAYS = 2**16  # that every topic is taken to allow


class MessageLimit:
    """It asks the topic once a block is large, and believes a refusal more than the topic's settings."""

    def __init__(self, topics: Callable[[], Topics], topic: str, wanted: int) -> None:
        self._topics = topics
        self._topic = topic
        self._wanted = wanted
        self._bytes: int | None = None

    def split(self, block: Block) -> list[Block]:
        if self._bytes is None and len(block.body) + ENVELOPE_SIZE > _ALWAYS:
            self._bytes = min(self._wanted, message_limit_in(self._topics().settings(self._topic), self._wanted))
        return block.split(max(_ALWAYS, self._bytes or 0))

    def lower(self, refused: Block) -> bool:
        """After a part was too large. False if no smaller one is worth trying."""
        self._bytes = (size := len(refused.body) + ENVELOPE_SIZE) // 2
        return size > _ALWAYS
