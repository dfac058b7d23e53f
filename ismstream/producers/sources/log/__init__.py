"""`follow: log`: the changes of many tables from PostgreSQL's log, after a load that meets it exactly."""
