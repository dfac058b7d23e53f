# Every change to every table, from the database's log, into a schema of the warehouse and a topic for each table.
source: {system: shop, follow: log}
sinks:
  warehouse: {system: warehouse, schema: shop, create: true, new_columns: add}
  events: {topic: "shop.#TABLE_NAME#", format: debezium}
