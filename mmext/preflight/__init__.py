"""The forecast behind ``mmext check``. May import any folder but cli, demo and runner."""
