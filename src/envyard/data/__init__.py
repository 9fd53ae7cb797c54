"""Reading users' task files and hub datasets, and writing datasets for trainers."""
