"""`mmext predict`."""
