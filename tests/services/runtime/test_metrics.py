"""The collectors that the services share."""

from prometheus_client import REGISTRY

from rangeline.services.runtime.metrics import GaugeSet


def test_replacing_series_removes_the_previous_ones():
    gauges = GaugeSet("test_backlog", "A test.", ["model"])
    REGISTRY.unregister(gauges)
    gauges.replace_series({("removed",): 1, ("retained",): 2})
    gauges.replace_series({("retained",): 3})
    [family] = gauges.collect()
    samples = [(sample.name, sample.labels, sample.value) for sample in family.samples]
    assert samples == [("test_backlog", {"model": "retained"}, 3)]
