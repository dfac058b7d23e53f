"""Several runs on one Kafka and one PostgreSQL state database."""

import os
import signal
import time

import pytest

from ismstream.model.errors import Unavailable
from ismstream.model.faults import Point
from ismstream.state.records import SOURCE, lane_origin
from ismstream.state.store import State
from tests.servers import until


@pytest.fixture
def shared(rig, scratch):
    source, first, second = scratch("postgresql").make_orders(20), scratch("postgresql"), scratch("mysql")
    rig.configure(state=scratch("postgresql").url)
    rig.systems(
        source=source,
        target={"url": first.make_copy().url, "timeout": "4s"},
        second={"url": second.make_copy().url, "timeout": "4s"},
    )
    rig.service(source={"fetch_count": 10}, sinks={"first": {}, "second": {"system": "second"}})
    return source, first, second


def assert_all_equal(source, *targets):
    for target in targets:
        assert target.copied() == source.orders()
        assert target.prepared() == []


def test_either_of_two_sets_of_workers_is_killed_and_the_other_carries_on(rig, shared):
    source, *targets = shared
    runs = [rig.start()]
    rig.applied(20)
    for round_ in (1, 2):
        runs.append(rig.start())
        runs[-1].logged("started the sink")
        until(lambda: all(runs[-1].child(role).net_connections() for role in ("producer", "processor", "sink")))
        source.add_orders(500)
        until(lambda: rig.status()["serial"] > source.count("orders") - 450)
        runs.pop(0).kill()
        killed = time.monotonic()
        source.add_orders(500)
        rig.applied(20 + 1000 * round_, seconds=30)
        print(f"carried on after {time.monotonic() - killed:.1f} s")
    assert_all_equal(source, *targets)


@pytest.mark.parametrize("origin", [SOURCE, lane_origin(["first", "second"])])
def test_trouble_that_another_host_has_reported_is_cleared_by_the_one_that_works(rig, shared, origin):
    rig.start()
    rig.applied(20)
    with State(rig.project.settings) as state:
        state.tasks.report_problem(state.tasks.get("orders"), origin, Unavailable("it was down"), failed=False)
    rig.reaches("running", seconds=20)


def test_frozen_workers_are_replaced_and_do_no_harm_when_they_wake(rig, shared):
    source, *targets = shared
    hosts = [rig.start("--role", "producer", "--role", "sink") for _ in range(2)]
    rig.start("--role", "processor")
    rig.applied(20)
    for point in (Point.RENDERED, Point.BRANCH_STAGED, Point.BEFORE_DECISION, Point.DECIDED, Point.BEFORE_LEDGER):
        rig.arm(point, "stop 1")
        source.add_orders(50)
        frozen = rig.fired(point)
        # With its supervisor stopped too, it stays frozen for as long as the test needs.
        [host] = [host for host in hosts if frozen in [child.pid for child in host.children()]]
        host.process.send_signal(signal.SIGSTOP)
        rig.applied(source.count("orders"))
        os.kill(frozen, signal.SIGCONT)
        source.add_orders(50)
        rig.applied(source.count("orders"))
        host.process.send_signal(signal.SIGCONT)
        until(lambda: not any(target.prepared() for target in targets))
        assert_all_equal(source, *targets)
    assert not any("has been frozen" in host.log for host in hosts)


def test_a_run_can_serve_one_service_of_a_project(rig, shared, scratch):
    source, *targets = shared
    other = scratch().make_copy()
    rig.systems(other=other)
    rig.service("other", sinks={"copy": {"system": "other"}})
    rig.cli("run", "--service", "other", "--until-idle")
    assert (rig.status()["state"], other.copied()) == ("new", source.orders())
    assert targets[0].count("copy") == 0


def test_a_role_alone_refuses_what_other_hosts_cannot_reach(local_rig):
    local_rig.systems(source="sqlite:///a.db", target="sqlite:///b.db")
    local_rig.service()
    assert "a kafka and a state that other hosts can reach" in local_rig.cli("run", "--role", "sink", status=2)
