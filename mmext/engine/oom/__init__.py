"""Repeats a step that has run out of memory."""
