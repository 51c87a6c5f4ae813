"""Ways to start a run: one role, every role as a local process, or all in one process."""
