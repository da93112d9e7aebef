"""Joins the detections of overlapping tiles and scenes into objects."""
