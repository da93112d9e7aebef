"""Reads label files. A format is one module, which formats.py lists."""
