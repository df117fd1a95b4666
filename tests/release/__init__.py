"""Today's code against what each release left behind. Each release has a folder, and the next begins as a copy."""
