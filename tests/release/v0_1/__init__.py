"""Release 0.1. Its apps and its client also run on 0.1 itself, so they may use nothing newer."""
