"""What Perdure needs of asyncio: tasks that can be stopped, threads, and a loop with no I/O."""
