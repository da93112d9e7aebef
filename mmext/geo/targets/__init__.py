"""The shapes of objects: boxes, masks and run lengths."""
