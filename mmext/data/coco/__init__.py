"""Mends and checks the labels of mmdet's CocoDataset."""
