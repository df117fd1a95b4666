"""Users' values: as bounded JSON, and back as what they were."""
