-- The source tables of the services in topics/, and the other databases that ismstream.yaml names.
create table customers (id integer primary key, name text not null);
create table orders (
  seq bigint generated always as identity primary key,
  customer_id integer not null references customers,
  region text not null,
  amount numeric(12, 2) not null,
  qty integer not null,
  ordered_at timestamptz not null default now()
);

insert into customers select n, 'customer ' || n from generate_series(1, 100) n;
insert into orders (customer_id, region, amount, qty)
select 1 + n % 100, (array['eu', 'us', 'asia'])[1 + n % 3], n % 5000 / 100.0, 1 + n % 5
from generate_series(1, 10000) n;

create database warehouse;
create database ismstream;
