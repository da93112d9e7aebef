"""Annotations and scores at COCO's size. May import upstream and core."""
