import copy
import random
from typing import NamedTuple

import pytest
import torch

from stoker.worker.drafters.base import Drafter
from tests.support import drafts


class Fitted(NamedTuple):
    target: object  # Folders.
    drafts: dict
    transcriptions: dict
    prompts: list


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A target, and drafters that have half learnt its greedy outputs for some prompts."""
    root, target, rng = tmp_path_factory.mktemp("fitted"), drafts.make_target(), random.Random(0)
    target.save_pretrained(root / "target")
    prompts = [[index, *rng.choices(range(drafts.VOCAB), k=10)] for index in range(4)]
    texts = target.generate(torch.tensor(prompts), max_new_tokens=40, do_sample=False).clone()
    kinds = {"medusa": (drafts.Medusa, 20), "redrafter": (drafts.ReDrafter, 15)}
    kinds |= {"eagle": (drafts.Eagle, 20), "eagle3": (drafts.Eagle3, 15)}
    modules = {name: kind(target).fit(texts, steps) for name, (kind, steps) in kinds.items()}
    folders = {name: module.save(root / name) for name, module in modules.items()}

    blurred = copy.deepcopy(target)
    blurred.lm_head.weight += 0.06 * torch.randn_like(blurred.lm_head.weight)
    blurred.save_pretrained(folders.setdefault("model", root / "model"))
    return Fitted(root / "target", folders, modules, prompts)


@pytest.fixture
def rounds(monkeypatch, free_drafts):
    """Records each sequence's tokens and their draft."""
    draft, seen = Drafter.draft, []

    def record(self, plan):
        drafts = draft(self, plan)
        seen.extend((plan.wishes[row].tokens.tolist(), each) for row, each in drafts.items())
        return drafts

    monkeypatch.setattr(Drafter, "draft", record)
    return seen
