"""The log as evidence: export, verify, replay and report it; prune, erase, restore and recover from it."""
