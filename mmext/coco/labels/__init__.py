"""Mends and counts the labels of a COCO file. May import no other room of coco."""
