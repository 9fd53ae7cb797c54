"""Our modules as Verifiers environments. The other direction is in `modules.verifiers`."""
