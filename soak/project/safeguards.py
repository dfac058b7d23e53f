"""Switches one safeguard off, to show that the run then fails. Each has the events that call for it."""

from dataclasses import replace
from functools import wraps
from pkgutil import resolve_name

OFF = {}


def _safeguard(*events):
    def register(switch_off):
        OFF[switch_off.__name__] = switch_off, [event.split(":") for event in events]

    return register


def _put(place, replacement):
    owner, _, name = f"ismstream.{place}".rpartition(".")
    assert hasattr(resolve_name(owner), name), place
    setattr(resolve_name(owner), name, replacement)


def _amend(place, change):
    """`change` gets what the function has returned."""
    original = resolve_name(f"ismstream.{place}")
    _put(place, wraps(original)(lambda *given, **named: change(original(*given, **named))))


@_safeguard("restore_the_state_database")
def ledger():
    """A checkpoint is held against the ledger."""
    _put("sinks.commit.startup.LaneStartup._check", lambda *_: None)
    _put("sinks.commit.startup.LaneStartup._check_ledger", lambda *_: None)
    _put("sinks.selection.BlockSelector._mind_restore", lambda *_: None)
    _put("state.records.Entry.is_marked_by", lambda *_: True)


@_safeguard("restore_a_quiet_target")
def restores():
    """A sink looks at its targets while no block is due."""
    _put("sinks.restores.has_gone_back", lambda *_: False)


@_safeguard("add_a_sink:serial")
def history():
    """`status` shows that a sink lacks history."""
    _amend("operations.status._with_history", lambda sink: replace(sink, lacks_history=False))


@_safeguard("rename_a_sink:serial")
def renames():
    """A renamed sink keeps its checkpoint."""
    _put("state.tasks.former_names", lambda *_: {})


@_safeguard("damage_and_repair:wal")
def verify():
    """`verify` reports the rows that differ."""
    _amend("operations.verify.comparison.Comparison.compare", lambda found: replace(found, counts={}, differences=[]))


@_safeguard()
def hashes():
    """A timestamp source passes over the rows that it has delivered."""
    _amend("producers.sources.timestamp.seen.Seen.has", lambda mask: mask & False)


@_safeguard()
def read_committed():
    """A topic's aborted records are not read."""
    client = resolve_name("ismstream.kafka.cluster.Cluster._client")

    def uncommitted(cluster, kind, tunable, fixed):
        return client(
            cluster, kind, tunable, fixed | {"isolation.level": "read_uncommitted"} if "check.crcs" in fixed else fixed
        )

    _put("kafka.cluster.Cluster._client", uncommitted)


@_safeguard()
def arrivals():
    """A file that comes again is not loaded again."""
    _put("state.arrivals.Arrivals.loaded", lambda *_: None)


@_safeguard()
def transactions():
    """A block of a log ends between two transactions."""
    _amend("producers.sources.log.source.Limits", lambda limits: type(limits)(1, 1, 1))
