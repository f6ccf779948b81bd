"""A server that is not ready while the file named by its argument contains a reason."""

import asyncio
import sys
from pathlib import Path

from rangeline.services.runtime.logging import start_logging
from rangeline.services.runtime.server import Service, run_server
from rangeline.shared.errors import UnavailableError
from rangeline.shared.settings import Settings


async def check_readiness():
    if reason := await asyncio.to_thread(Path(sys.argv[1]).read_text, "utf-8"):
        raise UnavailableError(reason)


if __name__ == "__main__":
    start_logging("cost", "warning")
    service = Service(apis=[], check_readiness=check_readiness)
    asyncio.run(run_server("cost", lambda _: service, Settings.from_environment()))
