"""Reading and writing PostgreSQL, MySQL/MariaDB and SQLite."""
