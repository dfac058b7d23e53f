"""`ismstream check`: tries all that a run will need, and changes nothing."""
