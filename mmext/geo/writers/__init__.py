"""Writes a map. A format is one function, which output.py lists."""
