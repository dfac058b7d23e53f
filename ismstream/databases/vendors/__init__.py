"""Oracle, SQL Server, Db2 and Informix. None has been run on a server yet."""
