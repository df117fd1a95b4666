"""What a run's page knows from the run's own commits."""
