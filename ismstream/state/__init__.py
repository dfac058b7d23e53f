"""The state database: tasks, leases, the ledger, and what the workers report."""
