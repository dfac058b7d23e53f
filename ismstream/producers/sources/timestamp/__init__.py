"""`follow: timestamp`: the inserts and updates of a table or a query, found by a column with the time of each."""
