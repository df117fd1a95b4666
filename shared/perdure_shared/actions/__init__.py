"""Actions: effects that are authorized, approved and settled once, whether a turn calls them or a workflow's step.

Read call.py first, then planner.py and ledger.py.
"""
