"""The workflow service: runs, their steps, and replay."""
