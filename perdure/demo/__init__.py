"""`perdure demo`: the examples, run as real processes and crashed on purpose."""
