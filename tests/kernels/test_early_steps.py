"""Steps that are staged before the verdict on the one in flight, and then corrected."""

import pytest

from tests.support.kernels import DEVICE, make_ops

# isort: split
from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.request import Request
from stoker.core.speculative import SpeculativeConfig
from stoker.engine.loop import Engine
from stoker.ops.reference import ReferenceOps
from stoker.worker import early, runner
from stoker.worker.drafters.base import Drafter
from stoker.worker.startup import load_worker
from tests.support.fake_worker import Transcript
from tests.support.folders import edit_json
from tests.support.graphs import ReplayedCalls


@pytest.mark.parametrize("mode", ["draft_target", "eagle"])
def test_tokens_and_drafts_are_the_references(tmp_path, free_drafts, monkeypatch, mode):
    """The draft model is the target, so its drafts move the next step. EAGLE's all miss."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 1}
    edit_json(tmp_path / "config.json", model_type="llama", num_attention_heads=1, **sizes)
    config = EngineConfig(
        model=str(tmp_path),
        load_format="dummy",
        dtype="float32",
        device=DEVICE.type,
        max_batch_size=1,
        max_num_tokens=4,
        kv_cache_config=KvCacheConfig(max_tokens=128, tokens_per_block=16),
        speculative_config=SpeculativeConfig(mode=mode, draft_model=tmp_path, max_draft_len=2),
    )
    if DEVICE.type == "cpu":
        monkeypatch.setattr(runner, "Graphs", ReplayedCalls)
        monkeypatch.setattr(runner.Runner, "_rehearse", lambda self: None)
    monkeypatch.setattr(runner, "_LONG_CONTEXT", 7)
    monkeypatch.setattr(runner, "_CONTEXT_PARTS", 2)
    drafts, shifts, draft, send = [], [], Drafter.draft, early._EarlyStep.send

    def record_drafts(self, plan):
        drafts.append(draft(self, plan))
        return drafts[-1]

    def record_shift(self, plan):
        before, step = self._ints[self._places[0]], send(self, plan)
        shifts.append(int(self._ints[self._places[0]] - before))
        return step

    def run(ops):
        drafts.clear()
        engine = Engine(load_worker(config, ops), config)
        tokens = Transcript(engine).run([Request(0, [4, 5], 7 if mode == "eagle" else 11)]).tokens
        return tokens, list(drafts)

    monkeypatch.setattr(Drafter, "draft", record_drafts)
    monkeypatch.setattr(early._EarlyStep, "send", record_shift)
    assert run(lambda device, dtype: make_ops(dtype)) == run(ReferenceOps)
    assert shifts.count(1 if mode == "eagle" else 2) >= 2
