"""Behind ``mmext init``: from scenes and labels to a config. May import raster and all below it."""
