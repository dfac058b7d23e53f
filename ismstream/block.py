"""For programs that read ismstream's topics. This import path is public."""

from ismstream.model.block import ENVELOPE_SIZE, FORMAT_1, FORMAT_2, Block, NotABlock, digest, pack, unpack

__all__ = ["ENVELOPE_SIZE", "FORMAT_1", "FORMAT_2", "Block", "NotABlock", "digest", "pack", "unpack"]
