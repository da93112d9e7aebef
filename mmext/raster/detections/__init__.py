"""The detector, and merging and scoring what it finds. May import no other room of raster."""
