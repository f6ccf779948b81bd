"""Validation errors of records."""

from typing import Literal

import pytest

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.schema import Record, to_record
from rangeline.shared.settings import Settings


class Stream(Record, frozen=True):
    frames_per_s: float
    order: Literal["oldest", "newest"] | None = None


class Workload(Record, frozen=True):
    streams: tuple[Stream, ...] = ()
    budget_w: float = 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"streams": [{"fps": 1}]}, "unknown field `fps`, at `streams[0]`. Choose from frames"),
        ({"streams": [{"budget_w": 1}]}, "It belongs above all tables."),
        ({"frames_per_s": 1}, "It belongs in the table streams."),
        ({"streams": [{"order": "x"}]}, "Choose from newest, oldest."),
        ({"streams": [{}]}, "missing required field `frames_per_s`, at `streams[0]`."),
    ],
)
def test_error_names_the_key_and_suggests_a_fix(values, message):
    with pytest.raises(InvalidInputError) as raised:
        to_record(values, Workload)
    assert message in str(raised.value)


def test_invalid_setting_names_its_variable_and_suggests_a_value(monkeypatch):
    monkeypatch.setenv("RANGELINE_LOG_LEVEL", "INFO")
    with pytest.raises(InvalidInputError, match=r"RANGELINE_LOG_LEVEL=INFO .*Did you mean 'info'"):
        Settings.from_environment()
