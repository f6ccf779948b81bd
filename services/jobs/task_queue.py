"""The RQ queue. Only this module and the `rq.Worker` subclass in `worker` import RQ."""

from contextlib import suppress
from enum import StrEnum
from typing import Final

import rq
from redis import Redis
from redis.client import Pipeline
from rq.exceptions import NoSuchJobError
from rq.serializers import JSONSerializer

type WorkerRecord = rq.worker.BaseWorker
"""A worker as registered in Redis, with its `hostname`, `pid` and `last_heartbeat`."""

_NO_TIMEOUT: Final = -1


class TaskName(StrEnum):
    """The function names in queued RQ jobs.

    The values are a stored format and not import paths: the worker maps them to functions.
    """

    RUN_ATTEMPT = "rangeline.services.jobs.tasks.run_ticket"
    CLOSE_ORPHANED_TRIALS = "rangeline.services.jobs.tasks.close_trials"


class TaskQueue:
    """A queue of tasks, which RQ calls jobs. An attempt's task has the attempt's id."""

    def __init__(self, redis: Redis) -> None:
        self.rq_queue = rq.Queue("rangeline", connection=redis, serializer=JSONSerializer)

    def enqueue_task(
        self,
        name: TaskName,
        argument: str,
        pipeline: Pipeline,
        *,
        task_id: str | None = None,
        at_front: bool,
    ) -> None:
        """Add to `pipeline` the commands that enqueue a call of task `name` with `argument`."""
        self.rq_queue.enqueue_call(
            name.value,
            args=(argument,),
            job_id=task_id,
            timeout=_NO_TIMEOUT,
            result_ttl=0,
            failure_ttl=60,
            at_front=at_front,
            pipeline=pipeline,
        )

    def cancel_task(self, task_id: str, pipeline: Pipeline) -> None:
        """Add to `pipeline` the commands that delete a task that is still queued."""
        self.rq_queue.remove(task_id, pipeline=pipeline)
        pipeline.delete(self.rq_queue.job_class.key_for(task_id))

    def delete_task(self, task_id: str) -> None:
        """Delete every RQ key and registry entry of a task, in any state. Idempotent."""
        queue = self.rq_queue
        with suppress(NoSuchJobError):
            queue.job_class.fetch(task_id, queue.connection, queue.serializer).delete()
        # A late heartbeat recreates the hash with too few fields for `fetch`.
        queue.connection.delete(queue.job_class.key_for(task_id))
        queue.intermediate_queue.remove(task_id)

    def list_dequeued_task_ids(self) -> list[str]:
        """Return the ids of the tasks that a worker has dequeued but not yet started."""
        return self.rq_queue.intermediate_queue.get_job_ids()

    def list_workers(self) -> list[WorkerRecord]:
        return rq.Worker.all(queue=self.rq_queue, serializer=JSONSerializer)
