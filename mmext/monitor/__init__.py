"""Hooks that watch a job and explain it. May import memory, upstream and core."""
