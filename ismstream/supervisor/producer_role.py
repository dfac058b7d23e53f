"""The producer role, with the kind of worker that each service needs."""

from ismstream.backfill.worker import BackfillingProducer
from ismstream.config.project import Project
from ismstream.jobs.worker import JobWorker
from ismstream.producers.role import ProducerRole
from ismstream.state.records import Task
from ismstream.worker.context import Context
from ismstream.worker.threads import Worker


def _worker(context: Context, task: Task, project: Project, role: ProducerRole) -> Worker:
    if project.services[task.service].kind == "deferred":
        return BackfillingProducer(context, task, project, role)
    return JobWorker(context, task, project, role)


def run_producer(context: Context) -> None:
    ProducerRole(context, _worker).run()
