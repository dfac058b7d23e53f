"""Lets a sink that is behind commit several blocks at once, where nothing depends on their bounds."""

from dataclasses import replace
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.service import Service
from ismstream.model.routed import Route, Routed
from ismstream.sinks.bad_rows import BadRows, DeadLetterStore
from ismstream.sinks.delivery import Delivery

MAX_ROWS, MAX_BYTES = 10_000, 2**21  # The bytes are compressed.
_SMALLEST_FETCH = 1000  # Whoever sets a smaller one wants small transactions.


def may_bundle(service: Service) -> bool:
    """Tasks, files and dead letters belong to one block, and parallel workers take their turns by block."""
    is_plain = (
        service.kind == "deferred" and not (service.post_tasks or service.parallel) and service.commit.rollback == "all"
    )
    fits = _SMALLEST_FETCH <= service.source.fetch_count <= MAX_ROWS // 2 and not service.source.busy_interval
    return is_plain and fits and all(sink.writes_table for sink in service.sinks.values())


def _shape(delivery: Delivery) -> object:
    routes = {
        sink: (route.columns, route.computed.schema.serialize()) for sink, route in delivery.routed.routes.items()
    }
    entry = delivery.entry
    return entry.period, entry.date, entry.table, delivery.sinks, delivery.routed.source.schema.serialize(), routes


def goes_with(first: Delivery, other: Delivery) -> bool:
    return bool(other.routed.routes) and other.entry.late is None and _shape(first) == _shape(other)


def bundle(deliveries: list[Delivery], dead_letters: DeadLetterStore) -> Delivery:
    """As one delivery under the last block's number."""
    bodies, last = [delivery.routed for delivery in deliveries], deliveries[-1]
    starts = [0, *accumulate(body.source.num_rows for body in bodies)]

    def route(sink: str) -> Route:
        routes, picked = [body.routes[sink] for body in bodies], None
        if any(one.picked is not None for one in routes):
            spans = zip(routes, starts, starts[1:], strict=False)
            picked = pa.concat_arrays(
                [pa.arange(low, high) if one.picked is None else pc.add(one.picked, low) for one, low, high in spans]
            )
        operations = None if routes[0].operations is None else pa.concat_arrays([one.operations for one in routes])
        return Route(
            picked, routes[0].columns, pa.concat_tables(one.computed for one in routes).combine_chunks(), operations
        )

    routed = Routed(
        pa.concat_tables(body.source for body in bodies).combine_chunks(),
        {sink: route(sink) for sink in last.routed.routes},
    )
    earlier = tuple((delivery.number, delivery.mark) for delivery in deliveries[:-1])
    return replace(last, routed=routed, bad_rows=BadRows(dead_letters, last.block, routed, last.sinks), earlier=earlier)
