"""Direct transfer: each file streams from store to store, to a temporary name that a retry goes on with."""

from contextlib import closing

from ismstream.jobs.agent_client import relay_for
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import SourceFile
from ismstream.jobs.target_files import TargetFiles, aims_in, target_of


def has_copied(attempt: Attempt) -> bool:
    return any(name.startswith("copy ") for name in attempt.steps)


def copy_files(attempt: Attempt, files: list[SourceFile]) -> None:
    meter, sources, aims, before = attempt.meter, {file.name: file for file in files}, aims_in(attempt.steps), 0
    meter.total_bytes, is_first = sum(sources[aim["source"]].size for aim in aims), True

    def progress(done: int) -> None:
        nonlocal is_first
        attempt.pause()
        meter.bytes = before + done
        if is_first:
            meter.restart()
        is_first = False
        if done and step not in attempt.steps:
            attempt.note({step: {"stamp": file.stamp}})

    with closing(relay_for(attempt.project, attempt.service.agent, progress)) as relay:
        for aim in aims:
            file, step = sources[aim["source"]], f"copy {aim['tag']}"
            earlier = attempt.steps.get(step, {})
            is_same = tuple(earlier.get("stamp", ())) == file.stamp
            if not (is_same and "size" in earlier):
                meter.doing = f"copying {file.name}"
                if not is_same:  # It is noted with its first bytes, and then replaces those of any other version.
                    attempt.note({step: None})
                size = relay.copy(file, target_of(aim), is_same)
                attempt.note({step: {"stamp": file.stamp, "size": size}})
            meter.bytes = before = before + file.size


def publish_copies(attempt: Attempt, targets: TargetFiles) -> None:
    for aim in aims_in(attempt.steps):
        targets.publish(target_of(aim), attempt.steps[f"copy {aim['tag']}"]["size"])
