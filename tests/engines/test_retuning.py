"""When an engine is tuned again. The tuner itself needs a GPU, and is tested there."""

import pytest

from stoker.checkpoint.manifest import TACTICS, Defaults, EngineFolder, Manifest
from stoker.engine.retuning import retune

pytest.importorskip("triton")


def test_only_another_card_with_gaps_is_tuned_and_only_once(tmp_path, monkeypatch):
    from stoker.ops.cuda.cards import CARDS
    from stoker.ops.cuda.kernel_cache import target_of
    from stoker.ops.cuda.tactics import Tactic, Tactics, user_table_path, write_table

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    unset = {"stoker_version": "", "quantization": None, "schemes": [], "layers": {}}
    target = target_of(CARDS["A100"])
    manifest = Manifest(**unset, kv_cache_dtype="auto", defaults=Defaults(), target=target)
    write_table(tmp_path / TACTICS, {site: [(1, Tactic("old"))] for site in ("both", "only there")})

    def num_runs(card, status=0):
        runs, gpu = [], CARDS[card]

        def run_tuner():
            runs.append(card)
            if not status:
                write_table(user_table_path(gpu.name), {"both": [(1, Tactic("new"))]})
            return status

        for _ in range(2):
            retune(EngineFolder(tmp_path, manifest, False), gpu, run_tuner)
        return len(runs)

    assert [num_runs("A100"), num_runs("L40S"), num_runs("A10", status=1)] == [0, 1, 2]
    assert Tactics(CARDS["L40S"].name).find("both", 1) == Tactic("new")
    monkeypatch.setattr("triton.__version__", "99")
    assert num_runs("A100") == 1
