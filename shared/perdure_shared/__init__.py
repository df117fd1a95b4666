"""What the services and the client have in common: the wire contract, the log, and the machinery around them."""
