"""A deployment on one machine: `perdure init` and `perdure dev`."""
