"""Finding and loading a module, and building its venv."""
