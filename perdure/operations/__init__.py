"""Looking after a deployment: securing it, diagnosing it, and all that changes its log by hand."""
