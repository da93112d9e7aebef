"""Builds a dataset's index once a machine, and stores it. May import no other room of coco."""
