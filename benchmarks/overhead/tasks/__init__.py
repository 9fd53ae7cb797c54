"""The same task for each runner: add two numbers, in one turn or in five."""
