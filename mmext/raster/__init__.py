"""From large rasters to tiles, and from tiles to a score. May import memory, upstream and core."""
