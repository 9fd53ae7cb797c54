"""How soon `envyard view` shows a large run."""
