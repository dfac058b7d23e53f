# A join as the source, applied by two workers that commit in serial order.
topic:
  config: {retention.ms: 86400000}
source:
  system: shop
  query: |
    select o.seq, c.name, o.amount
    from orders o join customers c on c.id = o.customer_id
    where o.seq > #STARTSEQ#
  serial: seq
  interval: 1s
parallel: {workers: 2, checkpoint: 3}
sinks:
  warehouse:
    system: warehouse
    table: customer_orders
    create: true
