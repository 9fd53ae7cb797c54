"""The run folder, and the statistics of what is in it."""
