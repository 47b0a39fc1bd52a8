"""A step takes only the cores that are free."""

import pytest
import torch

from stoker.ops.cpu import threads
from stoker.ops.cpu.threads import ThreadLimit, Usage, count_free_cores


@pytest.mark.parametrize(
    ("foreign_seconds", "num_free"), [(0.0, 4), (0.6, 4), (1.4, 3), (4.2, 2), (8.0, 1), (-3.0, 4)]
)
def test_counts_the_cores_that_others_leave(foreign_seconds, num_free):
    before, after = Usage(4, 10.0, 50.0), Usage(4, 12.0, 50.0 + foreign_seconds)
    assert count_free_cores(before, after) == num_free


@pytest.fixture
def four_threads():
    configured = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(configured)


@pytest.mark.parametrize(
    ("num_taken", "quota", "num_threads"),
    [(0, "max 100000", 4), (5, "max 100000", 3), (0, "200000 100000", 2)],
)
def test_the_limit_holds_for_the_step_alone(
    four_threads, monkeypatch, tmp_path, num_taken, quota, num_threads
):
    readings = iter([Usage(8, -2.0, 0.0), Usage(8, -1.0, num_taken)])
    monkeypatch.setattr(threads, "read_usage", lambda: next(readings))
    monkeypatch.setattr(threads, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    with ThreadLimit().applied():
        assert torch.get_num_threads() == num_threads
    assert torch.get_num_threads() == 4
