# Every order goes to PostgreSQL and the European ones to MariaDB, in one two-phase commit.
source:
  system: shop
  table: orders
  serial: seq
  interval: 1s
sinks:
  warehouse:
    system: warehouse
    table: orders
    create: true
  ledger:
    system: ledger
    table: eu_orders
    create: true
    where: region = 'eu'
    columns:
      seq: seq
      total: amount * qty
