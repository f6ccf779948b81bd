"""The Python client: `from rangeline import Client`."""

from rangeline.services.client.connection import Connection
from rangeline.services.client.frames import Frame
from rangeline.services.client.sync_client import Client

__all__ = ["Client", "Connection", "Frame"]
