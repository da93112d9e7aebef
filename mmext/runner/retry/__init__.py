"""Does a step again after it has run out of memory. May import the room guards."""
