"""Reads ahead on a request stream, with backpressure, while earlier requests are processed."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Final

from rangeline.services.runtime.handlers import to_public_error
from rangeline.services.runtime.request_budget import REQUEST_BUDGET

_MAX_BYTES: Final = 8 << 20
_MAX_REQUESTS: Final = 32


async def prefetch_requests[T](
    requests: AsyncIterator[bytes], parse: Callable[[bytes], T]
) -> AsyncGenerator[list[T]]:
    """Yield the requests received since the previous batch, each converted by `parse`.

    Reading pauses while `_MAX_REQUESTS` or `_MAX_BYTES` are queued or being processed. An error is
    raised after the requests that preceded it. Each batch is emptied when the caller resumes, so an
    idle stream retains no request.
    """
    queued: list[T] = []
    request_sizes: list[int] = []  # of the requests that are queued or being processed
    is_closed = False
    has_capacity, has_requests = asyncio.Event(), asyncio.Event()

    def is_full() -> bool:
        return (
            len(request_sizes) >= _MAX_REQUESTS
            or sum(request_sizes) >= _MAX_BYTES
            or (bool(request_sizes) and not REQUEST_BUDGET.allows_read_ahead)
        )

    async def read_requests() -> Exception | None:
        try:
            async for request in requests:
                if is_closed:
                    break
                REQUEST_BUDGET.acquire_bytes(len(request))
                request_sizes.append(len(request))
                queued.append(parse(request))
                del request
                has_requests.set()
                while is_full():
                    has_capacity.clear()
                    await has_capacity.wait()
        except Exception as error:
            return to_public_error(error)
        finally:
            has_requests.set()
        return None

    def release_requests(request_count: int) -> None:
        REQUEST_BUDGET.release_bytes(sum(request_sizes[:request_count]))
        del request_sizes[:request_count]
        has_capacity.set()

    reader = asyncio.create_task(read_requests())
    try:
        while queued or not reader.done():
            if not queued:
                has_requests.clear()
                await has_requests.wait()
                continue
            batch, queued = queued, []
            request_count = len(batch)
            yield batch
            batch.clear()
            release_requests(request_count)
        if error := reader.result():
            raise error
    finally:
        # The reader exits when the call ends. Cancelling it would leak a message in gRPC's core.
        is_closed = True
        queued.clear()
        release_requests(len(request_sizes))
