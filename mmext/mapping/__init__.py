"""Behind ``mmext predict``: from scenes and a checkpoint to a map. May import raster and all below it."""
