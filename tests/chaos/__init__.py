"""Real processes under real faults: `make chaos`."""
