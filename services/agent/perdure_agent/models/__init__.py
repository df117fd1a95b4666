"""Models: what a turn needs of one, and each provider's API."""
