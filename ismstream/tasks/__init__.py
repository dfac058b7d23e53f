"""The kinds of task, and how each is run."""
