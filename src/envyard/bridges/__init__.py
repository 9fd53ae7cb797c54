"""envyard in other tools, and other tools' environments in envyard. No bridge imports another."""
