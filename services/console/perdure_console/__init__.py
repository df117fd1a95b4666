"""The console: the read side, which nothing else needs in order to run."""
