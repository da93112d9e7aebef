"""`mmext init`: looks at scenes and labels, and writes a config that trains on them."""
