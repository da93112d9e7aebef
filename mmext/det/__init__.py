"""Adapts tiles to mmdet."""
