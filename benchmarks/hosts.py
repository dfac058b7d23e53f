"""Several services at once, on one set of workers and on two."""

import time
from functools import partial

import psutil

from benchmarks.bench import FINGERPRINT, NAMES, Stopwatch, compare
from benchmarks.scale import project
from tests.scratch import Scratch
from tests.servers import until

_ROWS, _ROLES = 2_000_000, ("producer", "processor", "sink")


def _transfer(bench, sources, hosts):
    """The tables are locked until every service has opened its target."""
    targets = [bench.target() for _ in sources]
    names = [f"s{n}" for n in range(len(sources))]
    with project(bench, sources[0], targets[0]) as rig:
        if hosts > 1:
            rig.configure(state=Scratch(bench.postgres).url)
        for name, source, target in zip(names, sources, targets, strict=True):
            rig.systems(**{f"{name}_source": source, f"{name}_target": target})
            rig.service(name, {"system": f"{name}_source", "interval": "1s"}, {"copy": {"system": f"{name}_target"}})
        last = str(sources[0].column("select max(seq) from orders")[0])
        locks = [source.begin("lock table orders") for source in sources]
        runs = [rig.start(*(f"--service={name}" for name in names[at::hosts])) for at in range(hosts)]
        for target in targets:
            until(lambda target=target: target.column("select to_regclass('ismstream_checkpoint')")[0], 90)
        time.sleep(8)  # Until the processors have shared out the topics.
        roles = {role: [run.child(role) for run in runs] for role in _ROLES}
        roles["Kafka"] = [psutil.Process(bench.kafka.host.broker.process.pid)]

        def used():
            return {role: sum(sum(one.cpu_times()[:2]) for one in own) for role, own in roles.items()}

        before, stopwatch = used(), Stopwatch(runs[0].process.pid)
        for lock in locks:
            lock.connection.close()
        for target in targets:
            until(lambda target=target: target.column("select last_serial from ismstream_checkpoint") == [last], 300)
        result = stopwatch.stop()
        result.role_seconds = {role: seconds - before[role] for role, seconds in used().items()}
    for source, target in zip(sources, targets, strict=True):
        columns = ", ".join(NAMES)
        assert target.run(FINGERPRINT.format(columns, "copy")) == source.run(FINGERPRINT.format(columns, "orders"))
    bench.drop(*targets)
    return result


def hosts(bench):
    """Two million orders: by one service, by four on one set of workers, and by four on two with a PostgreSQL state"""
    whole, quarters = [bench.orders(_ROWS)], [bench.orders(_ROWS // 4) for _ in range(4)]
    one, four, two_sets = compare(
        _ROWS,
        3,
        one=partial(_transfer, bench, whole, 1),
        four=partial(_transfer, bench, quarters, 1),
        two_sets=partial(_transfer, bench, quarters, 2),
    )
    print(f"  four services: {four / one:.2f} of one; on two sets of workers: {two_sets / one:.2f}")
