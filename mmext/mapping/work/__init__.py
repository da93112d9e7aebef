"""Running the model on tiles, in any number of processes, and keeping what it saw. May import objects."""
