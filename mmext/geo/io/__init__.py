"""Finds scenes, describes them, and decodes their pixels through GDAL."""
