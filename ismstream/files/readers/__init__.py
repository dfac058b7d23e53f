"""Files as rows: one module for each family of formats."""
