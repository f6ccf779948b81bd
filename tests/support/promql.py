"""Queries to a running Prometheus."""

import json
import math
import time
from urllib.parse import urlencode

from rangeline.services.cli.http import fetch_page


def query_series(url, query, *, over_s=0):
    """Return (labels, latest value) for each series with a non-NaN sample in the last `over_s`."""
    now_s = time.time()
    span = {"start": now_s - over_s, "end": now_s, "step": 1}
    page = fetch_page(f"{url}/api/v1/query_range?{urlencode({'query': query} | span)}")
    results = []
    for series in json.loads(page)["data"]["result"] if page else ():
        if numbers := [float(v) for _, v in series["values"] if not math.isnan(float(v))]:
            results.append((series["metric"], numbers[-1]))
    return results


def query_by_label(url, label, query):
    return {labels.get(label, ""): value for labels, value in query_series(url, query)}
