"""From label files to the objects of each scene. May import the room scenes."""
