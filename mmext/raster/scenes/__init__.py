"""Finding, describing and decoding scenes. May import no other room of raster."""
