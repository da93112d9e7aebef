"""Which rank gets which batch."""
