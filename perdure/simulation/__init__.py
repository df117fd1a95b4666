"""The real services on an in-memory bus, with a virtual clock and faults on demand. For tests alone."""
