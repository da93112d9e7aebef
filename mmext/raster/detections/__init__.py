"""The detector, and merging and scoring what it finds. May import the room scenes."""
