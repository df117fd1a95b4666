"""Limits: who may go now, and who waits.

Read limiter.py first, which is the limit itself, and then planner.py, which is the side of whoever wants a place.
"""
