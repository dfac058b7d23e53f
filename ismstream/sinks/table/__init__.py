"""Database tables as a target."""
