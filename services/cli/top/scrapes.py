"""Scrapes of all processes' metrics, directly or through Prometheus federation."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from rangeline.services.cli.http import fetch_page
from rangeline.services.cli.top.metric_window import Labels, Scrape
from rangeline.shared.errors import InvalidInputError, UnavailableError
from rangeline.shared.settings import Settings


def iterate_scrapes(settings: Settings, prometheus_url: str | None) -> Iterator[Scrape]:
    """Yield one scrape per second. Raise `UnavailableError` if the first one is empty."""
    if prometheus_url and not prometheus_url.startswith(("http://", "https://")):
        raise InvalidInputError(
            f"--prometheus must be a URL, such as http://{prometheus_url[:80]}."
        )
    for index in itertools.count():
        next_scrape_s = time.monotonic() + 1
        scrape = (
            _scrape_prometheus(prometheus_url) if prometheus_url else _scrape_processes(settings)
        )
        if not index and not scrape:
            raise UnavailableError(
                f"{prometheus_url} returns no Rangeline metrics. Is it a Prometheus server with "
                "a scrape job named `rangeline`?"
                if prometheus_url
                else f"no response from {settings.get_metrics_url('ingest')}. Is `rangeline up` "
                "running, with the same RANGELINE_PORT? For Docker Compose, add "
                "--prometheus http://127.0.0.1:9090."
            )
        yield scrape
        time.sleep(max(next_scrape_s - time.monotonic(), 0))


def _scrape_processes(settings: Settings) -> Scrape:
    """Scrape each process, adding the `service` and `instance` labels and an `up` sample."""
    services = settings.get_metrics_addresses()

    def fetch_metrics(address: str) -> tuple[str | None, float]:
        return fetch_page(f"http://{address}/metrics"), time.time()

    with ThreadPoolExecutor(len(services)) as executor:  # a hung process delays no other
        pages = list(executor.map(fetch_metrics, services))
    scrape: dict[str, dict[Labels, tuple[float, float]]] = defaultdict(dict)
    for (address, service), (page, time_s) in zip(services.items(), pages, strict=True):
        if page is not None:
            target_labels = {("instance", address), ("service", service)}
            for name, labels, value, _ in parse_samples(f"{page}up 1\n"):
                scrape[name][labels | target_labels] = value, time_s
    return scrape


def _scrape_prometheus(url: str) -> Scrape:
    """Return the latest samples of all replicas from the federation endpoint at `url`."""
    query = urlencode({"match[]": '{job="rangeline"}'})
    scrape: dict[str, dict[Labels, tuple[float, float]]] = defaultdict(dict)
    page = fetch_page(f"{url.rstrip('/')}/federate?{query}") or ""
    for name, labels, value, time_s in parse_samples(page):
        if "instance" in dict(labels):  # a service's metrics port responds too, without this label
            scrape[name][labels] = value, time_s
    return scrape


def parse_samples(page: str) -> Iterator[tuple[str, Labels, float, float]]:
    """Yield the name, labels, value and timestamp of each sample in the text format `page`."""
    with suppress(ValueError):  # an unrelated program may be listening on the port
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                labels = frozenset(sample.labels.items())
                yield sample.name, labels, sample.value, float(sample.timestamp or 0)
