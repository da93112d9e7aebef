"""Private names of other packages, differences between their versions, and the few patches."""
