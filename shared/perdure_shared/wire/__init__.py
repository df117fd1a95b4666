"""What goes over the bus: subjects, commands, queries and their replies."""
