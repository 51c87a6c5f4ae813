"""Every option, defined once, and how it is read from flags, environment and file."""
