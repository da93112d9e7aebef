"""The HTML page about a run. May import the room records."""

from .page import render

__all__ = ['render']
