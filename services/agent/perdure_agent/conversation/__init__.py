"""The conversation: its state, its history, and what each command comes to. No I/O."""
