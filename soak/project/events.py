"""What operators and administrators do to a project. An event that goes on beside the next faults returns a step."""

import os
import shutil
import signal
import time

from ismstream.model.faults import Point
from soak.project import servers
from tests.servers import until

_TARGETS = ("the PostgreSQL target", "the MariaDB target")


class Events:
    def __init__(self, site, operator, chance):
        self.site, self.operator, self.chance = site, operator, chance
        self._backups, self._added = {}, 0
        self.of_the_site = [
            *(self.restore_a_target, self.restore_a_quiet_target, self.restore_the_state_database),
            *(self.promote_a_postgresql_standby, self.promote_a_mariadb_replica),
        ]
        self.of_a_service = [
            *(self.delete_a_topic, self.add_a_column, self.add_a_sink, self.rename_a_sink),
            *(self.pause, self.backfill, self.damage_and_repair),
        ]

    def suits(self, event, service):
        return service.application.can_verify or event not in (self.add_a_sink, self.backfill, self.damage_and_repair)

    def back_up(self):
        """A backup is kept until it is used, so that any event can lie between the two."""
        for name in _TARGETS:
            if name not in self._backups:
                self._backups[name] = servers.back_up(self.site.servers[name])

    def restore_a_target(self):
        self.back_up()
        name = self.chance.choice(_TARGETS)
        time.sleep(1)
        shutil.rmtree(servers.restore(self.site.servers[name], self._backups.pop(name)))
        self.operator.ask_verify(self.chance.choice(self._verifiable()))

    def restore_a_quiet_target(self):
        """No block comes that would show it."""
        self.back_up()
        time.sleep(1)
        with self.operator.holding() as services:
            self.operator.await_equal(*services)
            name = self.chance.choice(_TARGETS)
            shutil.rmtree(servers.restore(self.site.servers[name], self._backups.pop(name)))
            self.operator.await_equal(*services)

    def _verifiable(self):
        return [one for one in self.site.services.values() if one.application.can_verify]

    def restore_the_state_database(self):
        """To a moment that every service has passed, while both hosts run. The remedy is a newer backup."""
        backup = servers.back_up(server := self.site.servers["the state server"])

        def blocks():
            return dict(self.site.postgres.run("select service, max(last_block) from ismstream_checkpoint group by 1"))

        known = {name: max(sink["block"] for sink in status["sinks"]) + status["blocks_under_way"]
                 for name, status in until(self.operator.statuses).items()}  # fmt: skip
        until(lambda: all(block > known[name] for name, block in blocks().items()), 120, "every service to move on")
        newer = servers.restore(server, backup)
        self.operator.await_stops("Restore a newer one")
        shutil.rmtree(servers.restore(server, newer))

    def promote_a_postgresql_standby(self):
        servers.promote_postgresql(self.site.servers["the PostgreSQL source"])

    def promote_a_mariadb_replica(self):
        site = self.site
        servers.promote_mariadb(site.servers["the MariaDB source"], site.replica, site.services["binlog"].application)

    def delete_a_topic(self, service):
        names = [f"{self.site.rig.prefix}.{service.name}.{end}" for end in ("source", "routed")]
        self.site.kafka.topics.delete(self.chance.choice([names, names[:1], names[1:]]), [])
        if service.name == "files":  # A job that has succeeded has no other copy of its rows for a restored target.
            for name in list(self._backups):
                shutil.rmtree(self._backups.pop(name))

    def add_a_column(self, service):
        service.application.add_column()

    def add_a_sink(self, service):
        """In place of the last one that was added. The operator learns from `status` that it needs a backfill."""
        self._added += 1
        service.sinks = {name: sink for name, sink in service.sinks.items() if not name.startswith("added")}
        service.save()
        until(lambda: len(self.operator.statuses().get(service.name, {}).get("sinks", ())) == len(service.sinks))
        self.operator.await_sinks(service)
        system, table = self.chance.choice(["postgres", "mariadb"]), f"{service.name}_{self._added}"
        service.sinks[f"added{self._added}"] = self.site.table(system, table, create=True)
        service.save()

    def rename_a_sink(self, service):
        service.rename(self.chance.choice(list(service.sinks)))

    def _stop_at(self, point, service):
        """Returns the process that has stopped there for this service."""
        with self.operator.holding() as services:
            self.operator.await_equal(*services)
            self.site.rig.arm(point, "stop")
            service.application.release()
            return self.site.rig.fired(point)

    def rename_before_an_append(self):
        """The job fails, and later ones append first. Chance seldom gives this or the next, so `--round` names them."""
        stopped = self._stop_at(Point.JOB_PLACED, service := self.site.services["files"])
        service.rename(next(name for name in service.sinks if name.startswith("file")))
        self.operator.await_sinks(service)
        os.kill(stopped, signal.SIGKILL)
        rows = len((file := service.sinks[service.renamed]).read())
        until(lambda: len(file.read()) > rows, 120, "a later job to append")

    def restore_a_renamed_decider(self, service):
        """To before the rename, while a block is in doubt."""
        service.rename(next(iter(service.sinks)))
        self.operator.await_sinks(service)
        stopped = self._stop_at(Point.BEFORE_DECISION, service)
        shutil.rmtree(servers.restore(self.site.servers[_TARGETS[0]], self._backups.pop(_TARGETS[0])))
        os.kill(stopped, signal.SIGKILL)

    def pause(self, service):
        def step():
            if self.operator.insist("task", "pause", service.name, unless="although other sinks have it"):
                self.operator.look_at_paused(service)
            self.operator.insist("task", "resume", service.name)

        return step

    def _keyed(self, service):
        return next((name, sink) for name, sink in service.sinks.items() if name.startswith("mariadb"))

    def backfill(self, service):
        return lambda: self.operator.command("backfill", service.name, "--sink", self._keyed(service)[0], "--rate", 500)

    def damage_and_repair(self, service):
        name, sink = self._keyed(service)
        table = sink.config["table"]
        service.application.hold()
        self.operator.await_equal(service)
        gone, changed = self.chance.sample(sink.database.column(f"select id from {table}"), 2)
        damages = [
            f"delete from {table} where id = {gone}",
            f"update {table} set amount = amount + 1 where id = {changed}",
            f"insert into {table} (id, version, amount) values (-1, 0, 0)",
        ]
        sink.database.run(*self.chance.sample(damages[: 3 if service.application.has_changes else 2], 2))
        self.operator.ask_verify(service)
        service.application.release()
        return lambda: self.operator.insist("verify", service.name, "--sink", name, "--repair")
