"""The files that a map is written as. May import objects."""
