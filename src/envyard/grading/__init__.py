"""Finding a reply's final answer, and deciding whether it is right."""
