"""The notifier: turns committed events into commands, and keeps the timers, channels and schedules."""
