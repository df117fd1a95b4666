"""The log: its format, the conditional append, and the aggregates that are loaded from it."""
