"""`ismstream run` as an operator meets it."""

import json
import signal
import subprocess
import sys
from contextlib import closing

import psutil
from confluent_kafka.admin import AdminClient

from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from tests.rig import Rig
from tests.servers import is_alive, until


def test_the_demo_of_a_log_ends_with_an_equal_mirror():
    command = [sys.executable, "-m", "ismstream", "demo", "--follow", "log", "--for", "3s"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("equal to the source") == 2, done.stdout + done.stderr


def test_the_demo_ends_by_finding_the_targets_equal_to_the_source():
    done = subprocess.run([sys.executable, "-m", "ismstream", "demo", "--for", "3s"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("equal to the source") == 3


def test_two_local_projects_run_side_by_side_and_neither_runs_twice(local_rig, tmp_path, scratch):
    other = Rig(tmp_path / "other")
    try:
        for rig in (local_rig, other):
            rig.systems(source=scratch().make_orders(5), target=scratch().make_copy())
            rig.service()
        broker = other.start(command="broker")
        first = local_rig.start()
        broker.logged("bootstrap.servers: 127.0.0.1:")
        assert "using the project's broker" in other.deliver()
        local_rig.applied(5)
        assert f"already running (process {first.process.pid})" in local_rig.cli("run", status=2)
        assert "already running" in other.cli("broker", status=2)
        listening = [c.laddr.ip for c in first.child("kafka.Kafka").net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening and all(address.endswith("127.0.0.1") for address in listening)

        children = first.children() + broker.children()
        first.process.send_signal(signal.SIGINT)
        assert (broker.stop(), first.process.wait(60)) == (0, 0)
        assert not any(map(is_alive, children))
    finally:
        other.close()


def test_ten_services_share_three_processes_and_a_failure_stays_with_its_service(rig, scratch):
    source, target = scratch("postgresql").make_orders(90), scratch("mysql")
    rig.systems(source=source, target=target)
    for n in range(7):
        rig.service(f"good{n}", sinks={"copy": {"table": f"copy{n}", "create": True}})
    rig.service("bad_sql", source={"query": "select * form orders"}, sinks={"copy": {"create": True}})
    rig.service("bad_topic", topic={"config": {"retention.ms": "soon"}}, sinks={"copy": {"create": True}})
    target.make_copy()
    mapping = {name: name for name in ("seq", "region", "amount")}
    raises = "case when seq = 45 then error('no') else qty end"
    rig.service("bad_mapping", source={"fetch_count": 10}, sinks={"copy": {"columns": {**mapping, "qty": raises}}})
    run = rig.start()

    assert "syntax error" in rig.reaches("failed", "bad_sql")["error"]
    assert "retention.ms" in rig.reaches("failed", "bad_topic")["error"]
    assert "block 5: serial 45, sink copy" in rig.reaches("failed", "bad_mapping")["error"]
    rig.applied(40, "bad_mapping")
    source.add_orders(10)
    for n in range(7):
        rig.applied(100, f"good{n}")
        assert target.orders(f"copy{n}") == source.orders()
    workers = run.children()
    assert len(workers) == 4  # with the fork server
    assert target.count("copy") == 40

    rig.service("bad_mapping", source={"fetch_count": 10}, sinks={"copy": {"columns": {**mapping, "qty": "qty + 0"}}})
    rig.cli("task", "resume", "bad_mapping")
    rig.applied(100, "bad_mapping")
    assert target.copied() == source.orders()
    assert run.children() == workers

    until(lambda: rig.status("good0")["lag_rows"] == 0)
    [shown] = json.loads(rig.cli("status", "--json", "--service", "good0"))["services"]
    expected = {"name": "good0", "state": "running", "serial": 100, "lag_rows": 0, "lag_seconds": 0, "error": None}
    assert expected.items() <= shown.items()
    assert {"name": "copy", "serial": 100, "error": None}.items() <= shown["sinks"][0].items()
    assert "syntax error" in rig.cli("status")


def test_a_renamed_target_column_stops_the_service_until_it_is_resumed(rig, scratch):
    source, target = scratch("mysql").make_orders(10), scratch("postgresql").make_copy()
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 4})
    rig.start()
    rig.applied(10)
    target.run("alter table copy rename qty to quantity")
    source.add_orders(10)
    assert "qty" in rig.reaches("failed")["sinks"][0]["error"]
    target.run("alter table copy rename quantity to qty")
    rig.cli("task", "resume", "orders")
    rig.applied(20)
    assert target.copied() == source.orders()


def test_blocks_that_were_mapped_by_the_old_configuration_are_mapped_again(rig, scratch):
    source = scratch().make_orders(30)
    target = scratch("postgresql").make_copy(columns="seq bigint, region varchar(2), amount numeric, qty integer")
    source.run("update orders set region = 'europe' where seq = 15")
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.start()
    error = rig.reaches("failed")["error"]
    assert "serial 15" in error and "column region" in error
    assert target.count("copy") == 10
    columns = {"seq": "seq", "region": "left(region, 2)", "amount": "amount", "qty": "qty"}
    rig.service(source={"fetch_count": 10}, sinks={"copy": {"columns": columns}})
    rig.cli("task", "resume", "orders")
    rig.applied(30)
    assert target.copied() == [(seq, region and region[:2], *rest) for seq, region, *rest in source.orders()]


def test_a_frozen_source_and_a_dropped_connection_are_retried_visibly(rig, server_db, scratch, proxy):
    source, target = server_db.make_orders(), scratch().make_copy()
    transfer = proxy(source.server)
    rig.systems(source={"url": source.url_at(transfer.port), "timeout": "2s"}, target=target)
    rig.service()
    transfer.cut_answer_at = b"row 5"
    source.insert("orders", [(f"row {n}", 1, 1) for n in range(1, 11)], "region, amount, qty")
    rig.start()
    rig.applied(10)
    assert transfer.dropped.is_set()

    transfer.flowing.clear()
    frozen = rig.reaches("retrying", seconds=20)
    assert "time" in frozen["error"] and frozen["lag_rows"] is None
    source.add_orders(5)
    transfer.flowing.set()
    rig.applied(15)
    rig.reaches("running")
    assert target.copied() == source.orders()


def test_equal_serials_survive_a_kill_after_the_first_block(rig, scratch):
    source, target = scratch("postgresql"), scratch().make_copy(columns="seq integer, name text")
    source.run("create table orders (seq int, name text)")
    source.insert("orders", list(zip([1, 2, 2, 2, 3], "abcde", strict=True)))
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 2})
    rig.arm("producer.after_ledger", "kill 1")
    rig.deliver()
    rig.fired("producer.after_ledger")
    assert target.column("select seq from copy order by arrival") == [1, 2, 2, 2, 3]
    assert sorted(target.column("select name from copy")) == list("abcde")


def test_large_rows_arrive_and_one_past_the_limit_is_named(rig, scratch):
    source, target = scratch("postgresql"), scratch("mysql")
    noise = "(select string_agg(md5(random()::text || n || g), '') from generate_series(1, {}) g)"
    source.run(
        "create table orders (seq bigserial primary key, body text)",
        f"insert into orders (body) select {noise.format(65536)} from generate_series(1, 1) n",
        f"insert into orders (body) select {noise.format(160)} from generate_series(1, 1000) n",
        f"insert into orders (body) select {noise.format(480000)} from generate_series(1, 1) n",
        "insert into orders (body) values (repeat('x', 17 * 1024 * 1024))",
    )
    rig.systems(source=source, target=target)
    # Three forms of the 15 MB row are more than one message holds, so its routed block has parts.
    columns = {"seq": "seq", "body": "body", "loud": "upper(body)", "back": "reverse(body)"}
    rig.service(sinks={"copy": {"create": True, "columns": columns}})
    rig.deliver(status=1)
    error = rig.status()["error"]
    assert "serial 1003" in error and "max_row_size" in error
    expected = source.run(
        "select seq, md5(body), md5(upper(body)), md5(reverse(body)) from orders order by seq limit 1002"
    )
    assert target.run("select seq, md5(body), md5(loud), md5(back) from copy order by seq") == expected


def test_a_foreign_message_on_a_topic_is_passed_over(rig, kafka, scratch):
    source, target = scratch().make_orders(3), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service(topic={"partitions": 3, "config": {"retention.ms": 3600000}}, source={"fetch_count": 2})
    run = rig.start()
    rig.applied(3)
    producer = kafka.cluster.producer()
    for topic in ("source", "routed"):
        producer.produce(f"{rig.prefix}.orders.{topic}", b"hello", partition=0)
    assert producer.flush(30) == 0
    source.add_orders(20)
    rig.applied(23)
    assert run.log.count("is passed over") == 2
    assert target.copied() == source.orders()

    # Ordinary lag tools see the truth.
    topics = Topics(kafka.cluster)
    for group, topic in (("processor", "source"), ("orders.sink", "routed")):
        for place in ((f"{rig.prefix}.orders.{topic}", partition) for partition in range(3)):
            until(lambda g=group, p=place: topics.committed(f"{rig.prefix}.{g}", *p) == topics.bounds(*p)[1])


def test_a_sink_whose_consumer_is_fenced_once_goes_on(rig, scratch, kafka):
    source, target = scratch().make_orders(1), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service()
    run, group = rig.start(), Cluster(rig.prefix, {}).sink_group("orders", None)
    rig.applied(1)
    admin = AdminClient({"bootstrap.servers": kafka.address})
    [member] = admin.describe_consumer_groups([group])[group].result().members
    with closing(kafka.cluster.consumer(group, member.group_instance_id)) as double:
        double.subscribe([f"{rig.prefix}.orders.routed"])
        until(lambda: (double.poll(0.05), double.assignment())[1])
    run.logged("fenced by other consumer")
    source.add_orders(1)
    rig.applied(2)
    assert target.copied() == source.orders()
