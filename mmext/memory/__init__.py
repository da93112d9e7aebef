"""What a step holds, and why it ran out of memory. May import upstream and core."""
