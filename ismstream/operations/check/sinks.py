"""What `ismstream check` tries for a service's sinks. Each kind of target has its own findings."""

from collections.abc import Sequence
from dataclasses import replace

from ismstream.model.findings import Notes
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
    yield from target_class(context, sink).findings(context, sink, with_mapping(context, sink, sample))


def check_commit(context: TargetContext, sinks: Sequence[str]) -> Notes:
    targets = [target for target in targets_of(context, sinks) if not target.follows]
    if len(targets) > 1:
        decider, *branches = decider_first(targets)
        prepared = ", ".join(dict.fromkeys(branch.name for branch in branches))
        yield "ok", f"two-phase: {decider.name} decides; prepared in {prepared}"
