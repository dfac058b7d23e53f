"""`ismstream verify`: compares the source with the table targets."""
