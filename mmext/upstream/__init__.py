"""The private names of mmengine, mmdet and torch, and the means to patch them. May import core."""
