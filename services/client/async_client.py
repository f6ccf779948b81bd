"""The asyncio client, which runs the calls of a `Client` on threads."""

import asyncio
import queue
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial, wraps
from typing import Any, Concatenate, Final, Self

from rangeline.services.client.frame_stream import FrameStream
from rangeline.services.client.frames import Frame, Target
from rangeline.services.client.pending_frames import PendingFrame
from rangeline.services.client.sync_client import Client
from rangeline.services.client.watch import Watch
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.results import Answer, Result

_EXECUTOR: Final = ThreadPoolExecutor(1024, "rangeline")
"""Threads start on demand. The event loop's default executor allows too few concurrent calls."""
_END_OF_STREAM: Final[Any] = object()

type _Source[Item] = Iterable[Item] | AsyncIterable[Item]


def _make_async[**P, T](
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    """Return a coroutine method that runs the `Client` method `method` on a thread."""

    @wraps(method)
    async def call_in_thread(self: AsyncClient, /, *args: P.args, **options: P.kwargs) -> T:
        return await asyncio.wrap_future(_EXECUTOR.submit(method, self.blocking, *args, **options))

    return call_in_thread


class AsyncClient:
    """Takes the same arguments as `Client`. A cancelled call may still take effect."""

    def __init__(self, host: str | None = None, port: int | None = None, **options: Any) -> None:
        self.blocking = Client(host, port, **options)
        """The underlying `Client`. Call its jobs, models and cost APIs with `asyncio.to_thread`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = _make_async(Client.close)
    recognize = _make_async(Client.recognize)
    result = _make_async(Client.result)
    end_track = _make_async(Client.end_track)

    async def send(self, frame: Frame) -> Result:
        """Run `Client.send`."""
        return await self._run_frame_call(self.blocking._send_frame, frame)

    async def submit(self, frame: Frame) -> bool:
        """Run `Client.submit`."""
        return await self._run_frame_call(self.blocking._submit_frame, frame)

    async def _run_frame_call[T](self, call: Callable[[Frame, PendingFrame], T], frame: Frame) -> T:
        """Register `frame` before `call`'s thread starts, so that a later `end_track` waits."""
        pending_frames = self.blocking._pending_frames
        pending = pending_frames.add_frame(frame)
        future = _EXECUTOR.submit(call, frame, pending)
        future.add_done_callback(lambda _: pending_frames.remove_frames(pending))  # if cancelled
        return await asyncio.wrap_future(future)

    def recognize_many(
        self,
        targets: _Source[Target],
        *,
        model: str,
        reading: Reading = DEFAULT_READING,
        threshold: float | None = None,
        in_flight: int = 32,
    ) -> AsyncGenerator[Answer]:
        """Run `Client.recognize_many`. `targets` may be an asynchronous iterable."""
        stream_call = partial(
            self.blocking.recognize_many,
            model=model,
            reading=reading,
            threshold=threshold,
            in_flight=in_flight,
        )
        return _apply_stream_call(stream_call, targets)

    def stream(self, frames: _Source[Frame], *, in_flight: int = 32) -> AsyncGenerator[Result]:
        """Run `Client.stream`. `frames` may be an asynchronous iterable."""
        return _stream_frames(self.blocking._create_frame_stream(in_flight), frames)

    @asynccontextmanager
    async def watch(
        self, track: str = "", *, after: str | None = None, from_start: bool = False
    ) -> AsyncIterator[AsyncIterator[Result]]:
        """Run `Client.watch` under `async with`. The subscription is active on entry."""
        watch_future = _EXECUTOR.submit(
            self.blocking.watch, track, after=after, from_start=from_start
        )
        try:
            watch = await asyncio.wrap_future(watch_future)
            async with aclosing(_iterate_in_thread(watch)) as results:
                yield results
        finally:
            watch_future.add_done_callback(_close_watch)


def _close_watch(watch_future: Future[Watch]) -> None:
    if not watch_future.cancelled() and not watch_future.exception():
        watch_future.result().close()


async def _stream_frames(stream: FrameStream, frames: _Source[Frame]) -> AsyncGenerator[Result]:
    # An asynchronous source's frames are registered on the event loop, before any other task runs.
    registered_frames = (
        (stream.register_frame(frame) async for frame in frames)
        if isinstance(frames, AsyncIterable)
        else map(stream.register_frame, frames)
    )
    with closing(stream):
        results = _apply_stream_call(stream.stream_results, registered_frames)
        async with aclosing(results):
            async for result in results:
                yield result


def _apply_stream_call[Item, T](
    stream_call: Callable[[Iterable[Item]], Generator[T]], items: _Source[Item]
) -> AsyncGenerator[T]:
    """Apply the blocking generator function `stream_call` to `items`, asynchronously."""
    if isinstance(items, AsyncIterable):
        return _stream_async_source(stream_call, items)
    return _iterate_in_thread(stream_call(items))


async def _stream_async_source[Item, T](
    stream_call: Callable[[Iterable[Item]], Generator[T]], items: AsyncIterable[Item]
) -> AsyncGenerator[T]:
    """Feed `items` to the blocking generator function `stream_call`, and yield its responses.

    The source advances only after its previous item is sent, so it may reuse its buffer.
    """
    loop = asyncio.get_running_loop()
    item_queue, was_sent = queue.SimpleQueue[Item](), asyncio.Event()

    async def enqueue_items() -> None:
        async for item in items:
            was_sent.clear()
            item_queue.put(item)
            await was_sent.wait()

    def dequeue_items() -> Iterator[Item]:
        while (item := item_queue.get()) is not _END_OF_STREAM:
            yield item
            loop.call_soon_threadsafe(was_sent.set)

    source_task = asyncio.create_task(enqueue_items())
    source_task.add_done_callback(lambda _: item_queue.put(_END_OF_STREAM))
    try:
        async with aclosing(_iterate_in_thread(stream_call(dequeue_items()))) as responses:
            async for response in responses:
                yield response
        await source_task  # raises the source's error after the responses to the sent items
    finally:
        source_task.cancel()


async def _iterate_in_thread[T](iterator: Generator[T] | Watch) -> AsyncGenerator[Any]:
    """Yield the items of the blocking `iterator`, advancing it on demand on another thread.

    The thread is a daemon, since an idle source can block it indefinitely.
    """
    requests = queue.SimpleQueue[Future[Any] | None]()

    def serve_requests() -> None:
        with closing(iterator):
            while (future := requests.get()) and future.set_running_or_notify_cancel():
                try:
                    future.set_result(next(iterator, _END_OF_STREAM))
                except BaseException as error:
                    future.set_exception(error)

    threading.Thread(target=serve_requests, daemon=True).start()
    try:
        while True:
            requests.put(future := Future[Any]())
            if (item := await asyncio.wrap_future(future)) is _END_OF_STREAM:
                return
            yield item
    finally:
        requests.put(None)
