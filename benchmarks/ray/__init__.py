"""The CPU that Ray adds to a step."""
