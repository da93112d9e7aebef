"""Matching detections with labels, and the metrics."""
