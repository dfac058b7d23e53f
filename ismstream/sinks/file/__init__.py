"""Files as a target."""
