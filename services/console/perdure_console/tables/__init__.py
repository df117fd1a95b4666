"""The index's tables. Each module has a schema, and what each event does to it."""
