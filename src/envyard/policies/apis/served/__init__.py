"""The three APIs from the server's side, for the gateway: a request to read, and a reply to write."""
