"""Models: what a turn needs of one, Claude, and a scripted one for tests."""
