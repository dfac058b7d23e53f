"""What the logs of all databases have in common."""
