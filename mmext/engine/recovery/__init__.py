"""What a job does about a bad step, a bad sample or a signal."""
