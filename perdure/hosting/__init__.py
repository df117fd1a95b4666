"""Runs one service of an app as a process, with its probes, metrics and logs."""
