"""`envyard view`: runs and their transcripts, in the terminal."""
