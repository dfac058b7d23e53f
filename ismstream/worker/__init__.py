"""What the roles share: a thread for each service, retries, logs and metrics."""
