"""Small things that every folder uses. Imports nothing else of mmext."""
