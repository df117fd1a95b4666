"""What every service runs: the command loop, the query server, and the work that is leased."""
