"""The values of a block's #NAME# parameters, for file names and post tasks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from ismstream.config.service import Service
from ismstream.model.dates import Pattern
from ismstream.model.parameters import Parameters, Value
from ismstream.state.records import Entry

_OF_SINK = ("TGT_FILE_NAME", "FILE_SIZE", "TGT_TABLE_NAME")


def time_text(service: Service, seconds: float) -> str:
    zone = service.source.timezone
    return f"{datetime.fromtimestamp(seconds, ZoneInfo(zone) if zone else None):%Y-%m-%d %H:%M:%S}"


def block_parameters(name: str, service: Service, entry: Entry, rows: int) -> dict[str, Value]:
    return {
        "SERVICE_ID": name,
        "PROC_DT": f"{entry.date:%Y%m%d}",
        "JOB_ORDER": entry.job_order,
        "START_SEQ": entry.upto if entry.first_serial is None else entry.first_serial,
        "END_SEQ": entry.upto if entry.last_serial is None else entry.last_serial,
        "DATA_COUNT": rows,
        "END_REACHED": "true" if entry.end_reached else "false",
        "SRC_TABLE_NAME": entry.table,
        "PROC_START_TIME": time_text(service, entry.fetched_at),
    }


def moments(service: Service, parameters: Parameters) -> Callable[[Pattern], datetime]:
    """What a date pattern in a name shows: the business date, or the fetch where that says too little."""

    def moment(pattern: Pattern) -> datetime:
        of_fetch = pattern.has_time or service.source.reset.when == "none"
        return datetime.fromisoformat(str(parameters["PROC_START_TIME" if of_fetch else "PROC_DT"]))

    return moment


@dataclass(frozen=True)
class BlockParameters:
    common: Parameters
    outputs: Mapping[str, Parameters]  # by sink

    @classmethod
    def merge(cls, parts: Iterable[dict[str, Any]]) -> "BlockParameters":
        """From the lanes' own, as they were stored."""
        lanes = sorted((cls(**part) for part in parts), key=lambda lane: str(lane.common["PROC_END_TIME"]))
        return cls(lanes[-1].common, {sink: output for lane in lanes for sink, output in lane.outputs.items()})

    def of(self, sinks: list[str]) -> dict[str, Value]:
        """The file and the table are those of the first sinks that have one. One sink has its own count."""
        outputs = [self.outputs.get(sink, {"DATA_COUNT": 0}) for sink in sinks]
        own = {name: next((output[name] for output in outputs if name in output), None) for name in _OF_SINK}
        return {**self.common, **own, **({"DATA_COUNT": outputs[0]["DATA_COUNT"]} if len(outputs) == 1 else {})}

    def servers(self, sinks: list[str]) -> list[str]:
        """Those that these sinks' files went to."""
        return [str(server) for sink in sinks if (server := self.outputs.get(sink, {}).get("server"))]
