"""What `ismstream check` tries for a service's sinks. Each kind of target has its own findings."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ismstream.model.columns import type_of
from ismstream.model.findings import Notes
from ismstream.model.table_changes import info_of, own_names
from ismstream.processors.changes import needs_full
from ismstream.processors.routing import Router
from ismstream.sinks.commit.startup import decider_first
from ismstream.sinks.kinds import target_class, targets_of
from ismstream.sinks.target import Sample, TargetContext


def with_mapping(context: TargetContext, sink: str, sample: Sample) -> Sample:
    service = context.service
    router, config = Router(service, context.project.folder), service.sinks[sink]
    if sample.source is None or config.handler:  # A handler need not cope with a table without rows.
        return sample
    rows = router.route_rows(sink, sample.source, service.source.serial).apply(sample.source)
    config.key_among(rows.column_names)
    return replace(sample, mapped=rows)


def check_sink(context: TargetContext, sink: str, sample: Sample) -> Notes:
    if context.service.source.has_changes and sample.source is not None:
        router = Router(context.service, context.project.folder)
        mapped = router.map_changes(sink, sample.source)[0]
        yield from _large_values(router, sink, sample.source)
        sample = replace(sample, mapped=mapped if own_names(mapped) else None)
    else:
        sample = with_mapping(context, sink, sample)
    yield from target_class(context, sink).findings(context, sink, sample)


def _large_values(router: Router, sink: str, changes: pa.Table) -> Notes:
    mapping, info = router.change_mapping(sink, changes), info_of(changes)
    if large := sorted(name for name in (mapping.may_lack if mapping else ()) if _may_be_large(changes, name)):
        cause = f"for {info.label} it can need {', '.join(large)}, which the log omits if large and unchanged"
        yield "warning", str(needs_full(info, cause))


def _may_be_large(changes: pa.Table, name: str) -> bool:
    """PostgreSQL moves a value out of its row from about 2 kB."""
    type_ = type_of(changes.field(name))
    return type_.kind in ("text", "binary", "json", "array", "other") and (type_.size or 2000) > 500


def check_commit(context: TargetContext, sinks: Sequence[str]) -> Notes:
    targets = [target for target in targets_of(context, sinks) if not target.follows]
    if len(targets) > 1:
        decider, *branches = decider_first(targets)
        prepared = ", ".join(dict.fromkeys(branch.name for branch in branches))
        yield "ok", f"two-phase: {decider.name} decides; prepared in {prepared}"
