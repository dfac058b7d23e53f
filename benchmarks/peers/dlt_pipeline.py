"""Runs in an environment of its own: dlt_pipeline.py SOURCE_URL TARGET_URL FILE_FORMAT"""

import sys

import dlt
from dlt.sources.sql_database import sql_table

if __name__ == "__main__":
    source, target, file_format = sys.argv[1:]
    if target.startswith("mysql"):
        destination, dataset = (
            dlt.destinations.sqlalchemy(target.replace("mysql:", "mysql+pymysql:")),
            target.rpartition("/")[2],
        )
    else:
        destination, dataset = dlt.destinations.postgres(target), "public"
    rows = sql_table(
        source.replace("postgresql:", "postgresql+psycopg2:"),
        "orders",
        backend="connectorx",
        backend_kwargs={"conn": source},
    )
    pipeline = dlt.pipeline("orders", destination=destination, dataset_name=dataset)
    pipeline.run(rows, table_name="copy", write_disposition="append", loader_file_format=file_format)
