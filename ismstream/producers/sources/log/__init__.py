"""`follow: log`: the changes of many tables from a database's log, after a load that meets it exactly."""
