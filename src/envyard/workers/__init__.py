"""The handle through which the runtime uses an environment, and the places where episodes run."""
