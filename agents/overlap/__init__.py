"""The search for a way to overlap a task's compute with its communication."""
