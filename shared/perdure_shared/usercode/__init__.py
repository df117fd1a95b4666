"""Users' functions: what they take and return, and how they are called."""
