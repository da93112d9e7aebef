"""Every private name of mmengine, mmdet or torch, and every patch of them. May import core."""
