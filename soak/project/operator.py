"""Watches `status`, does what an error says to do, and holds each report of success against the checker."""

import json
import re
import shlex
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from ismstream.model.errors import IsmError
from ismstream.operations.status import project_status
from ismstream.state.store import State
from soak.project import checker
from soak.project.readers import DOWN, JobFile, Table
from tests.servers import until

STALE_SECONDS = 15  # for which `status` may be out of date: a lease, and a look at the targets
_RECOVERY_SECONDS, _TRIES = 150, 12


class Finding(AssertionError):
    """The promise is broken, or a service does not go on."""


def commands_in(message):
    """Those of the first remedy that names any."""
    remedy = re.split(r", or |\. Or |\. To go on ", message[max(0, message.find("`ismstream ")) :])[0]
    return [shlex.split(command) for command in re.findall(r"`ismstream ([^`]+)`", remedy)]


def is_green(status):
    is_level = status["lag_rows"] == 0
    has_backfill = status["backfill"] and status["backfill"]["state"] == "running"
    is_marked = status["failed_jobs"] or status["dead_letters"] or any(one["lacks_history"] for one in status["sinks"])
    return status["state"] == "running" and is_level and not (is_marked or has_backfill or status["waiting"])


def _patiently(action):
    def attempt():
        with suppress(*DOWN):
            return [action()]

    return until(attempt, _RECOVERY_SECONDS, "a database")[0]


class Operator:
    def __init__(self, site, say):
        self.site, self.say = site, say
        self.remedies, self.reports, self.stale_seconds = Counter(), Counter(), 0.0
        self._tries, self._first_errors = Counter(), {}

    @cached_property
    def _state(self):
        return self.site.enter_context(State(self.site.rig.project.settings))

    def statuses(self):
        with suppress(IsmError):
            return {status.name: asdict(status) for status in project_status(self.site.rig.project, self._state)}
        return {}

    def command(self, *arguments):
        status, output = self.site.rig.run(*arguments)
        if "Traceback" in output:
            raise Finding(f"`{arguments}` has crashed: {output}")
        if status:
            self.say(f"     `{' '.join(map(str, arguments))}` exits with {status}: {output[-600:].strip()}")
        return status, output

    def insist(self, *arguments, unless=None):
        """A server may be down, or the service may have stopped. False if it fails with the text `unless`."""
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while (outcome := self.command(*arguments))[0]:
            if unless and unless in outcome[1]:
                return False
            if time.monotonic() > deadline:
                raise Finding(f"`{arguments}` does not succeed")
            time.sleep(1)
            self.attend(arguments[2 if arguments[0] == "task" else 1])
        return True

    def attend(self, name):
        """Returns the service's status if it asks for nothing."""
        if (status := self.statuses().get(name)) is None:
            return None
        if status["state"] == "failed":
            message = status["error"]
            if not (commands := commands_in(message)):
                raise Finding(f"{name} has stopped, and names no command: {message}")
        elif status["failed_jobs"]:
            message, first = status["failed_jobs"][0]["error"], status["failed_jobs"][0]["id"]
            has_failed_before = self._first_errors.setdefault(first, message) != message
            if gone := re.match(r"in_(\d+)\.csv is gone", message):  # An older state database has archived it.
                self.site.services[name].application.send(int(gone[1]))
                self.remedies["have it sent again"] += 1
            if "Put them back" in message and (service := self.site.services[name]).renamed:  # It was in mid-job.
                service.rename(service.renamed)
                self.await_sinks(service)
                self.remedies["put the sinks back"] += 1
            commands = commands_in(message) + [
                ["batch", "retry", job["id"], "--no-wait"] for job in status["failed_jobs"]
            ]
            # Only a job that had failed can be overtaken by others' appends, since nobody else writes to the file.
            if has_failed_before and (work := re.search(r"The rows are in (\S+\.tmp)\.", message)):
                commands = [self._finish_append(name, first, Path(work[1]))]
        elif any(sink["lacks_history"] for sink in status["sinks"]) and status["state"] == "running":
            message, commands = "a sink lacks history", [["backfill", name]]
        else:
            return status
        self.say(f"     {name}: {message}")
        self._tries[name, message] += 1
        if self._tries[name, message] > _TRIES:
            raise Finding(f"the remedy does not help {name}: {message}")
        if self._tries[name, message] == 2 and status["state"] == "failed":  # As the log says of every stop.
            commands = [["task", "resume", name]]
        for command in commands:
            self.remedies[" ".join(word for word in command if re.fullmatch("[a-z-]+", word) and word != name)] += 1
            if self.command(*command)[0]:
                break
        return None

    def _finish_append(self, name, job, work):
        """Does what depends on the rows that the receiver has, and returns the command that follows."""
        retry = ["batch", "retry", job, "--no-wait"]
        file = next(sink for sink in self.site.services[name].sinks.values() if isinstance(sink, JobFile))
        if not any(has := file.has_rows_of(work)):
            return [*retry, "--accept-changes"] if has else retry
        if not all(has):
            raise Finding(f"other jobs have appended to a file that has only a part of the job {job}")
        work.unlink()
        self.remedies["delete the work file"] += 1
        return retry

    @contextmanager
    def holding(self):
        """Yields all services, whose applications write nothing meanwhile."""
        services = list(self.site.services.values())
        for service in services:
            service.application.hold()
        yield services
        for service in services:
            service.application.release()

    def await_sinks(self, service):
        def has_them():
            with suppress(IsmError):
                return self._state.tasks.get(service.name).sinks.keys() == service.sinks.keys()

        until(has_them, 120, "the workers to have the topic config")

    def await_stops(self, remedy):
        """Every service that has work must stop, and one must name this remedy."""

        def errors():
            found = [
                (one["state"] == "failed" and one["error"]) or (one["failed_jobs"] and one["failed_jobs"][0]["error"])
                for one in self.statuses().values()
            ]
            return found if found and all(found) else None

        try:
            found = until(errors, 60, "every service to stop")
        except AssertionError:
            states = {name: (one["state"], one["error"]) for name, one in self.statuses().items()}
            raise Finding(f"services go on with an older state database: {states}") from None
        if not any(remedy in error for error in found):
            raise Finding(f"no service says {remedy!r}: {found}")
        self.remedies[remedy.lower()] += 1

    def faults(self, service, names=None):
        application = service.application
        found = {name: _patiently(service.sinks[name].read) for name in names or service.sinks}
        source = application.committed()
        faults = {
            name: checker.faults_in(application, source, service.sinks[name], rows) for name, rows in found.items()
        }
        return {name: kinds for name, kinds in faults.items() if kinds}

    def ask_verify(self, service):
        """While nothing is written, a sink that it calls equal must be so."""
        service.application.hold()
        output = self.site.rig.run("verify", service.name, "--json")[1]
        for verdict in json.loads(output)["sinks"] if output.startswith("{") else ():
            is_whole = not any(verdict[key] for key in ("missing", "extra", "changed", "uncovered", "error", "unseen"))
            if verdict["compared"] and is_whole:
                self.reports["`verify` said equal"] += 1
                if faults := self.faults(service, [verdict["sink"]]):
                    raise Finding(f"a false report: verify calls a sink of {service.name} equal: {_brief(faults)}")
            elif verdict["compared"]:
                self.reports["`verify` found something"] += 1
        service.application.release()

    def look_at_paused(self, service):
        """No block can land, and each is in all targets or in none."""
        before = {name: _patiently(sink.committed) for name, sink in service.sinks.items()}
        time.sleep(1)
        after = {name: _patiently(sink.committed) for name, sink in service.sinks.items()}
        if moved := [name for name, rows in after.items() if len(rows) != len(before[name])]:
            raise Finding(f"a false report: {service.name} is paused, and rows still reach {moved}")
        groups = {}
        for name, rows in before.items():
            is_history = service.application.has_changes and service.sinks[name].keeps_history
            groups.setdefault(is_history, set()).add(frozenset(rows))
        if any(len(contents) > 1 for contents in groups.values()):
            counts = {name: len(rows) for name, rows in before.items()}
            raise Finding(f"half-committed: {service.name} is paused, and its sinks differ: {counts}")
        self.reports["a pause"] += 1

    def look_at_totals(self):
        """A mirror never shows a part of a source transaction."""
        for service in list(self.site.services.values()):
            mirror = next(sink for sink in service.sinks.values() if isinstance(sink, Table))
            if (total := service.application.total) is not None:
                had_skipped = self._has_skipped(service)
                with suppress(*DOWN):
                    found = sum(amount for (_, _, amount), _ in mirror.read())
                    self.reports["a mirror's total"] += 1
                    if found != total and not (had_skipped or self._has_skipped(service)):
                        raise Finding(f"half-committed: the mirror of {service.name} has the total {found}")

    def _has_skipped(self, service):
        with suppress(IsmError):
            return any(sink.lacks_history for sink in self._state.tasks.get(service.name).sinks.values())
        return True

    def await_equal(self, *services):
        """Their applications must be held. Returns once `status` is green and the checker finds nothing."""
        deadline, green_since, faults = time.monotonic() + _RECOVERY_SECONDS, {}, {}
        waiting = list(services)
        while waiting:
            for service in list(waiting):
                name, status = service.name, self.attend(service.name)
                if not (status and is_green(status)):
                    green_since.pop(name, None)
                    continue
                stale = time.monotonic() - green_since.setdefault(name, time.monotonic())
                if not (faults := self.faults(service)):
                    self.reports["`status` was green"] += 1
                    waiting.remove(service)
                elif stale > STALE_SECONDS:
                    raise Finding(f"a false report: {name} has been green for {stale:.0f} s: {_brief(faults)}")
                else:
                    self.stale_seconds = max(self.stale_seconds, stale)
            if time.monotonic() > deadline:
                stuck = {one.name: (self.statuses().get(one.name), _brief(self.faults(one))) for one in waiting}
                raise Finding(f"services do not go on: {stuck}")
            time.sleep(0.5 * bool(waiting))
        self._tries.clear()


def _brief(faults):
    return "; ".join(
        f"{sink} has {len(rows)} {kind}, such as {rows[:3]}"
        for sink, kinds in faults.items()
        for kind, rows in kinds.items()
    )
