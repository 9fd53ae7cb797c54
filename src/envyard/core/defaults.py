"""The defaults that hold whoever asks: a command, a judge or a bridge."""

KEY_VAR = "OPENAI_API_KEY"
RETRIES = 5
STEP_TIMEOUT = 300.0  # seconds
MEMORY_LIMIT = 4096  # megabytes
