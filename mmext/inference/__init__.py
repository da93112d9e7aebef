"""`mmext predict`: runs a trained detector over whole scenes, and writes a map."""
