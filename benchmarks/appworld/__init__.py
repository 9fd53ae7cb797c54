"""How fast an AppWorld episode starts, and its memory."""
