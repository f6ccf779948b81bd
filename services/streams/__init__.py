"""Tracks, frames and results in Redis. Each state change is one Lua script, and so is atomic.

FrameProducer -> a queue per model version -> FrameConsumer -> the results stream -> ResultReader
"""

from rangeline.services.streams.consumer import FrameConsumer, TrackSegment
from rangeline.services.streams.dead_letters import DeadLetterQueue
from rangeline.services.streams.entries import FrameEntry, FrameHeader, FrameOutcome
from rangeline.services.streams.keys import PREFIX
from rangeline.services.streams.producer import FrameProducer, PreprocessedFrame
from rangeline.services.streams.queue_registry import QueueRegistry
from rangeline.services.streams.results import ResultReader

__all__ = [
    "PREFIX",
    "DeadLetterQueue",
    "FrameConsumer",
    "FrameEntry",
    "FrameHeader",
    "FrameOutcome",
    "FrameProducer",
    "PreprocessedFrame",
    "QueueRegistry",
    "ResultReader",
    "TrackSegment",
]
