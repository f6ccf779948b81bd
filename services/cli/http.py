"""HTTP requests to the metrics endpoints and to Prometheus."""

import urllib.request
from http.client import HTTPException
from typing import Final

_TIMEOUT_S: Final = 2.0


def fetch_page(url: str) -> str | None:
    """Return the response body, or None on failure. Like gRPC calls, it bypasses HTTP proxies."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=_TIMEOUT_S) as response:
            return str(response.read(), errors="replace")
    except OSError, HTTPException:
        return None
