"""The wire formats of the three model APIs. They know nothing of HTTP, so either end can use them."""
