"""What the overview says of a service beside its backfill."""

from ismstream.console.pages import render
from ismstream.operations.backfill.status import BackfillStatus
from ismstream.operations.status import ServiceStatus, SinkStatus

FRAME = {"root": "./", "path": "/", "project": "ismstream", "user": None, "may_write": True, "down": {}}


def overview(state, error=None):
    backfill = BackfillStatus("backfill", state, ["a"], None, 1, 2, 0.5, None, 1, error)
    sinks = [SinkStatus(name, lacks_history=True) for name in "ab"]
    service = ServiceStatus("orders", "running", sinks=sinks, backfill=backfill)
    return render("services", services=[service], trends={"orders": []}, stuck=set(), **FRAME)


def test_a_failed_backfill_is_shown():
    assert "The last backfill has failed: no room" in overview("failed", "no room")


def test_a_running_backfill_hides_only_the_faults_of_its_own_sinks():
    page = overview("running")
    assert ("The sink a lacks history" in page, "The sink b lacks history" in page) == (False, True)
