"""What a runner costs when the model costs nothing."""
