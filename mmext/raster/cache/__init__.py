"""The cache of decoded blocks that a machine shares. May import the room scenes."""

from .blocks import BlockCache, Piece, attach, attached

__all__ = ['BlockCache', 'Piece', 'attach', 'attached']
