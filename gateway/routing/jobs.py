"""Durable jobs, on DBOS. After a crash, finished steps are skipped and the interrupted one
reruns."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from dbos import DBOS, DBOSPortableJSONSerializer, SetEnqueueOptions

from gateway.logs import failure, log
from gateway.site import Site

P = ParamSpec("P")
T = TypeVar("T")

# Left alone, DBOS derives this from the code, and an upgrade would strand unfinished jobs.
APPLICATION_VERSION = "1"
KEEP_FINISHED = timedelta(hours=1)


class Step(Protocol):
    def __call__(
        self, function: Callable[Concatenate[Site, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...


Workflow = Callable[[Step, str], None]


class StepFailed(Exception):
    """Stands in for an error whose message may quote a patient's data, since DBOS stores errors."""


class Jobs:
    """At most one job of a workflow is queued or running for one key."""

    def __init__(self, site: Site, workflows: Mapping[Workflow, int]) -> None:
        self._site, self._concurrency = site, workflows
        self._running: dict[Workflow, set[str]] = {workflow: set() for workflow in workflows}
        DBOS(
            config={
                "name": "oncogate",
                "system_database_url": site.database.url.render_as_string(hide_password=False),
                "application_version": APPLICATION_VERSION,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "ERROR",
                "use_listen_notify": False,
            }
        )
        self._durable = {workflow: self._register(workflow) for workflow in workflows}

    def __enter__(self) -> "Jobs":
        DBOS.launch()
        self._queues = {
            workflow: DBOS.register_queue(workflow.__name__, worker_concurrency=concurrency)
            for workflow, concurrency in self._concurrency.items()
        }
        return self

    def __exit__(self, *_: object) -> None:
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=10)

    def start(self, workflow: Workflow, key: str) -> None:
        if key in self._running[workflow]:
            return
        with SetEnqueueOptions(deduplication_id=key, duplication_policy="return-existing"):
            self._queues[workflow].enqueue(self._durable[workflow], key)
        DBOS.wake_queue(workflow.__name__)

    def running(self, workflow: Workflow) -> int:
        return len(self._running[workflow])

    def prune(self) -> None:
        """DBOS keeps every finished job for ever."""
        before = (datetime.now(UTC) - KEEP_FINISHED).isoformat()
        while finished := DBOS.list_workflows(
            status=["SUCCESS", "ERROR"],
            end_time=before,
            limit=500,
            load_input=False,
            load_output=False,
        ):
            DBOS.delete_workflows([job.workflow_id for job in finished])

    def _register(self, workflow: Workflow) -> Callable[[str], None]:
        def durable(key: str) -> None:
            self._running[workflow].add(key)
            try:
                workflow(self._step, key)
            finally:
                self._running[workflow].discard(key)
                self._site.nudge()

        durable.__qualname__ = workflow.__name__
        return DBOS.workflow(name=workflow.__name__)(durable)

    def _step(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def guarded() -> T:
            try:
                return function(self._site, *args, **kwargs)
            except Exception as error:
                log.error("step.failed", step=function.__name__, **failure(error))
                raise StepFailed(type(error).__name__) from None

        # What reaches this far is the database or the disk, and those come back.
        options: Any = {"name": function.__name__, "retries_allowed": True, "max_attempts": 8}
        return DBOS.run_step(options, guarded)
