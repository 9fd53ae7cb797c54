"""Reading users' task files and hub datasets."""
