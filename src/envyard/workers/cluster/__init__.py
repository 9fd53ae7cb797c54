"""Workers on a Ray cluster. Ray is imported only once an address has been given."""
