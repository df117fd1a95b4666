"""Reads the log, and turns events into commands and timers."""
