"""Scenes, tiles and shapes. Nothing here imports an mm* package."""
