"""Lists the model versions that have a queue: those with a queued frame or a recent track."""

from rangeline.services.runtime.redis_client import BLOCK_MS, AsyncRedis
from rangeline.services.streams.keys import QUEUES
from rangeline.services.streams.script import Script


class QueueRegistry:
    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis
        self._list_script = Script(redis, "queues")
        self._latest_id = b"0"

    async def list_model_refs(self) -> set[str]:
        """Return the `NAME@VERSION` of every queue."""
        self._latest_id, queues = await self._list_script()
        return {model.decode() for model, _, _ in queues}

    async def wait_for_new_queue(self) -> None:
        """Block until a queue is newer than the last `list_model_refs`, for at most `BLOCK_MS`."""
        await self._redis.call("XREAD", "BLOCK", BLOCK_MS, "STREAMS", QUEUES, self._latest_id)

    async def get_backlogs(self) -> dict[str, tuple[int, float]]:
        """Return each queue's length and its oldest frame's age in seconds, by `NAME@VERSION`."""
        _, queues = await self._list_script()
        return {model.decode(): (length, age_ms / 1000) for model, length, age_ms in queues}
