"""Finding and loading modules, and giving them the packages that they need."""
