"""The processor role: a Faust agent for each service.

Faust acknowledges an event even when the agent raises, and `send` only enqueues. So an agent takes its
events without acknowledgement, waits for the broker's answer, and acknowledges last. Faust also stops all
agents while one agent's buffer is full, so each empties its buffer into a queue of its own.
"""

import asyncio
import logging
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from aiokafka import errors as kafka_errors
from faust.exceptions import ProducerSendError
from faust.types import TP

from ismstream.config.project import Project
from ismstream.kafka.message_limit import MessageLimit
from ismstream.model import faults
from ismstream.model.block import Block, NotABlock, Parts
from ismstream.model.errors import IsmError, Misconfigured, Unavailable
from ismstream.processors.overrides import App, Consumer, make_app
from ismstream.processors.routing import Router
from ismstream.state.records import CONFIG, MAPPING, Task
from ismstream.worker.context import Context
from ismstream.worker.metrics import beat, count_block
from ismstream.worker.retries import Reporter, retry_until_stopped
from ismstream.worker.threads import TICK
from ismstream.worker.timeouts import call_within

log = logging.getLogger("ismstream")
_STUCK_SECONDS = 60
_QUEUE_BYTES = 32 * 2**20  # beyond which a service's partitions are not read
_TOO_LARGE = (kafka_errors.MessageSizeTooLargeError, kafka_errors.RecordListTooLargeError)
_REFUSALS = (*_TOO_LARGE, kafka_errors.TopicAuthorizationFailedError)


class _TooLarge(Exception):
    """The block must be sent again, in smaller parts."""


class ServiceProcessor:
    """Reads one service's source topic, maps each block, and writes it to the routed topic at least once."""

    def __init__(self, context: Context, app: App, service: str) -> None:
        self._context = context
        self._app = app
        self._service = service
        self._topic = context.cluster.routed_topic(service)
        self._routed = app.topic(self._topic)
        self._limit: MessageLimit  # It comes with the router.
        self._partitions = context.partitions[service]
        self._router: Router | None = None
        self._task: Task | None = None
        self._trusted_until = 0.0
        self._reporter: Reporter | None = None
        self._thread = ThreadPoolExecutor(1, f"{service} processor")
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._parts: dict[int, Parts] = defaultdict(Parts)
        self._queued_bytes = 0
        self._paused: set[TP] = set()

    async def process(self, stream: Any) -> None:
        forwarding = asyncio.ensure_future(self._forward_all())
        try:
            async for event in stream.noack().events():
                self._queue.put_nowait(event)
                self._queued_bytes += len(event.message.value or b"")
                if self._queued_bytes > _QUEUE_BYTES:
                    self._paused.add(event.message.tp)
                    self._consumer.stop_reading(event.message.tp)
        finally:
            forwarding.cancel()

    @property
    def _consumer(self) -> Consumer:
        return cast(Consumer, self._app.consumer)

    async def _forward_all(self) -> None:
        while True:
            event = await self._queue.get()
            try:
                await self._forward(event.message.value, event.message.partition)
            except Exception as error:
                await self._app.crash(error)
                return
            self._queued_bytes -= len(event.message.value or b"")
            event.ack()
            while self._paused and self._queued_bytes < _QUEUE_BYTES // 2:
                self._consumer.read_again(self._paused.pop())

    async def _forward(self, message: bytes, partition: int) -> None:
        parts = await asyncio.wrap_future(self._thread.submit(self._route, message, partition))
        rest = list(parts)
        while rest:
            faults.reach(faults.Point.MAPPED)
            try:
                if not await self._send(rest.pop(0)):
                    return
            except _TooLarge:
                rest = self._limit.split(Block.join(parts))
            faults.reach(faults.Point.ROUTED)

    def _load_task(self) -> None:
        if self._task is not None and not self._task.problems and time.monotonic() < self._trusted_until:
            return  # A block that is mapped by a configuration just replaced is asked for again.
        task, self._trusted_until = self._context.state.tasks.get(self._service), time.monotonic() + TICK
        if self._task is None or self._task.revision != task.revision:
            self._reporter = Reporter(self._context, task, MAPPING)
        self._task = task

    def _project(self, task: Task) -> Project:
        while (project := self._context.project_for(task)) is None:
            if self._context.stop.wait(0.05):
                raise Unavailable("the worker stops")
        return project

    def _route(self, message: bytes, partition: int) -> list[Block]:
        """The routed block's parts. There are none for a block that is dropped, which a resend repairs."""
        retry_until_stopped(self._load_task, self._context.stop, lambda error: log.warning("retrying: %s", error))
        task, reporter, number = self._task, self._reporter, None
        assert task is not None and reporter is not None
        try:
            # A part is acknowledged at once. If the others then go to another processor, a resend repairs that.
            if (block := self._parts[partition].add(Block.decode(message))) is None:
                return []
            number = block.number
            if not task.can_map(number) or block.task != task.id or task.has_failed(CONFIG):
                return []
            project, started = self._project(task), time.monotonic()
            service = project.services[self._service]
            if self._router is None or self._router.service is not service:
                self._router = Router(service, project.folder)
                self._limit = MessageLimit(lambda: self._context.topics, self._topic, service.message_limit)
            routed = retry_until_stopped(partial(self._map, self._router, block), self._context.stop, reporter.retrying)
            parts = retry_until_stopped(partial(self._limit.split, routed), self._context.stop, reporter.retrying)
            count_block(self._service, block.row_count, started)
        except Unavailable:  # A handler was still waiting when the worker had to stop.
            return []
        except NotABlock as error:
            log.warning("%s: a message on the source topic is passed over, because %s", self._service, error)
            return []
        except Exception as error:
            reporter.failed(error, number)
            self._trusted_until = 0.0
            return []
        return parts

    def _map(self, router: Router, block: Block) -> Block:
        if not any(any(sink.mapping) for sink in router.service.sinks.values()):
            return router.route(block)
        seconds = router.service.mapping_timeout
        if (outcome := call_within(seconds, partial(router.route, block), router.interrupt)).done():
            return outcome.result()
        self._router = None  # The abandoned thread may still be using it.
        raise Misconfigured(
            f"the sinks' handlers and expressions have not mapped it in {seconds:g} s",
            "Correct the one that hangs, or raise mapping_timeout.",
        )

    async def _send(self, part: Block) -> bool:
        reporter, partitions = self._reporter, self._partitions
        assert reporter is not None
        while True:
            try:
                sending = await self._routed.send(
                    value=part.encode(), partition=part.number % partitions, headers=part.headers()
                )
                await sending
            except (kafka_errors.KafkaError, ProducerSendError) as error:
                cause = error.__cause__ or error
                if isinstance(cause, _TOO_LARGE) and self._limit.lower(part):
                    raise _TooLarge from None
                text = f"Kafka refuses the routed block: {type(cause).__name__}"
                if isinstance(cause, _REFUSALS):
                    refusal = Misconfigured(text, "Check the routed topic's access rights and max.message.bytes.")
                    await asyncio.to_thread(reporter.failed, refusal, part.number)
                    return False
                await asyncio.to_thread(reporter.retrying, Unavailable(text, block=part.number))
                await asyncio.sleep(1)
            else:
                if reporter.has_reported:
                    await asyncio.to_thread(reporter.fine)
                return True


async def _serve(context: Context) -> None:
    app = make_app(context.cluster, context.identity(*sorted(context.partitions)))
    for service in context.partitions:
        topic = app.topic(context.cluster.source_topic(service))
        app.agent(topic, name=service, concurrency=1)(ServiceProcessor(context, app, service).process)
    starting = asyncio.ensure_future(app.start())
    working = time.monotonic()
    while not context.stop.is_set():
        await asyncio.sleep(TICK)
        beat()
        cause = (starting.done() and starting.exception()) or app.crash_reason
        if cause:
            raise cause if isinstance(cause, IsmError) else Unavailable(f"Faust has stopped: {cause!r}")
        # After a fatal error of the group, Faust stays alive and does nothing.
        working = time.monotonic() if starting.done() and not app.rebalancing else working
        if time.monotonic() > working + _STUCK_SECONDS:
            raise Unavailable(f"Faust has not joined its consumer group in {_STUCK_SECONDS} s")
    if starting.done():
        await app.consumer.commit()
        if not context.assignment.is_alone:  # Leaving the group lets another host take over at once.
            await app.stop()


def run_processor(context: Context) -> None:
    """Returns without unwinding Faust's tasks and threads, so the caller must end the process."""
    if not context.partitions:
        while not context.stop.wait(1):
            beat()
        return
    asyncio.new_event_loop().run_until_complete(_serve(context))
