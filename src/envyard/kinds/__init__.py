"""The ready-made kinds of environment, with their rubrics, parsers and tools; mixes and the curriculum."""
