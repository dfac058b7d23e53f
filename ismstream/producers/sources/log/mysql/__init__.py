"""Follows the binary log of MySQL or MariaDB, which holds DDL and leaves cascades out."""
