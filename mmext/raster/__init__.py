"""From large rasters to tiles, and from tiles to a map. May import memory, upstream and core."""
