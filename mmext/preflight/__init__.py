"""The forecast behind ``mmext check``."""
