"""The vocabulary, `Environment`, `Episode` and the referee. Needs only msgspec."""
