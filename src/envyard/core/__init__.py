"""The vocabulary and the authoring classes. Needs only msgspec, and nothing else of envyard."""
