"""The order of a job's draws and batches. May import memory, upstream and core."""
