"""The names of the Redis keys. User text is only ever a key's suffix, so keys cannot collide.

A track is one hash:
    id, model, begun       its unique id, its model version, and the results cursor at its start
    members                how each ensemble member's input is built
    accepted, released     the counts of accepted frames and of published results
    ended                  set when the client ends the track
    frame:ID               empty while the frame is queued, then its result's cursor
    profiles:MEMBER        the total count of profiles received
    profile:MEMBER:SLOT    a ring buffer of the latest profiles
    outcome:NUMBER         by sequence number, an outcome that awaits earlier frames
    memory                 the scores of the latest published frames, which image models fuse
"""

from typing import Final

PREFIX: Final = "rangeline:1:"
"""The number is the version of all formats under this prefix."""

TRACK: Final = PREFIX + "track:"
RETIRED: Final = PREFIX + "retired:"
"""An ended track is renamed to this and its id if its name is reused while frames are queued."""
END_REQUEST: Final = PREFIX + "end-request:"
"""The reply to an EndTrack call, by the length of its request id, that id and the track."""
TRACK_COUNT: Final = PREFIX + "track-count"
LIVE_TRACKS: Final = PREFIX + "live-tracks"
QUEUE: Final = PREFIX + "frames:"
QUEUES: Final = PREFIX + "queues"
RESULTS: Final = PREFIX + "results"
DEAD_LETTERS: Final = PREFIX + "dead-letters"
GROUP: Final = "inference"
