"""What the bridges share: episodes for a server or a trainer that has the model at its own end."""
