"""The producer role, with the kind of worker that each service needs."""

from ismstream.batch.worker import JobWorker
from ismstream.config.project import Project
from ismstream.producers.deferred import ServiceProducer
from ismstream.producers.role import ProducerRole
from ismstream.roles import Context, Worker
from ismstream.state.records import Task


def _worker(context: Context, task: Task, project: Project, role: ProducerRole) -> Worker:
    if project.services[task.service].kind == "deferred":
        return ServiceProducer(context, task, project, role)
    return JobWorker(context, task, project, role)


def run_producer(context: Context) -> None:
    ProducerRole(context, _worker).run()
