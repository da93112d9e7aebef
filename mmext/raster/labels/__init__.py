"""From label files to the objects of each scene. May import the room scenes."""

from .source import LabelSource, Objects

__all__ = ['LabelSource', 'Objects']
