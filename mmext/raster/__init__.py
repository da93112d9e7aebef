"""Scenes, their tiles and labels, the block cache, and the way back from tiles to scenes."""
