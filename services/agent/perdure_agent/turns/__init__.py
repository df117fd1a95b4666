"""Working on a conversation: what comes next, and the effects that call models, tools and hooks."""
