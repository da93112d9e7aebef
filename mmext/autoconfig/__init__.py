"""`mmext init`."""
