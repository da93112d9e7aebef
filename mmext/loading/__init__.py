"""Faster twins of the steps in which a DataLoader spends its time. May import upstream and core."""
