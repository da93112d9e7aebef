"""The cache of decoded blocks that a machine shares. May import the room scenes."""
