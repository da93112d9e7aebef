"""The adapter from tiles to mmseg."""
