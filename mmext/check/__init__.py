"""`mmext check`."""
