"""Pictures of tiles and detections."""
