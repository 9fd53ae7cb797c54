"""Eighteen tasks of our own for the real engine. Everyone in them is made up."""
