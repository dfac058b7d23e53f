"""What `ismstream check` tries for a sink that writes files."""

from contextlib import closing

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.config.sink import Sink
from ismstream.files.pgp import check_keys
from ismstream.model.dates import patterns_in
from ismstream.model.errors import Unavailable
from ismstream.model.findings import Notes
from ismstream.model.parameters import used_in
from ismstream.sinks.file.sink import FileSink, connection_of


def check_file(project: Project, service: str, name: str, rows: pa.Table | None, config: Sink | None = None) -> Notes:
    """`config` stands in for the sink's own, for one table of a log."""
    config = config or project.services[service].sinks[name]
    with closing(connection_of(project, service, name, str(config.system))) as connection:
        sink = FileSink(project, service, name, connection)
        sink.config = config
        if sink.handler is None:
            yield from _name(project.services[service], config)
        if rows is not None:
            sink.writer.encode(rows)
        if config.pgp:
            yield "ok", check_keys(config.pgp, "write")
        if not connection.system.rename:
            yield "warning", "with rename: false a receiver can see half a file, and can get one again after a crash"
        addresses, down = connection.system.addresses, []
        for address in addresses:
            try:
                yield from _server(sink, address.key)
            except Unavailable as error:
                down.append(str(error))
        for cause in down:
            yield "error" if len(down) == len(addresses) else "warning", cause


def _server(sink: FileSink, server: str) -> Notes:
    with sink.connection.use(server) as store:
        if "offset" in sink.abilities(store) and sink.config.if_exists == "append":
            yield (
                "warning",
                f"{store.address} cannot write at an offset (REST), so a worker that freezes in an append can add "
                "its rows again when it wakes",
            )
        outcome = "" if store.has_directory(store.address.directory) else ", which will be created"
        yield "ok", f"{sink.connection.name}: {sink.writer.layout.type} files in {server}{outcome}"


def _name(service: Service, sink: Sink) -> Notes:
    if sink.if_exists == "append":
        return
    used, reset = used_in(str(sink.file)), service.source.reset.when
    patterns = patterns_in(str(sink.file))
    # One with a time of day shows the fetch, and the blocks of several dates can be fetched together.
    parts = {part for pattern in patterns if not pattern.has_time for part in pattern.parts}
    dated = "PROC_DT" in used or {"year", "month", "day"} <= parts or {"year", "day_of_year"} <= parts
    if "JOB_ORDER" in used:
        if reset == "none" or dated:
            return
        clash = "comes again after a reset"
    elif used & {"START_SEQ", "END_SEQ"}:
        survives_resets = reset == "none" or (dated and reset.endswith("_date"))
        if survives_resets and service.commit.rollback == "all":
            return
        clash = "comes again when dead letters are replayed" if survives_resets else "comes again after a reset"
    elif patterns or used & {"PROC_DT", "PROC_START_TIME"}:
        clash = "is the same for blocks that are fetched close together"
    else:
        clash = "is the same for every block"
    outcome = "overwrite earlier rows" if sink.if_exists == "overwrite" else "stop the service unless the file is gone"
    yield "warning", f"the name {sink.file} {clash}, which would {outcome}. Give it #PROC_DT# and #JOB_ORDER#"
