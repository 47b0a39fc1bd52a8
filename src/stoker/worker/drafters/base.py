"""What every drafter does. A wrong draft costs time, but can never change an output."""

from abc import ABC, abstractmethod

from torch import Tensor

from stoker.core.plan import Plan, Wish
from stoker.core.request import Request
from stoker.ops.operands import Attention
from stoker.worker.drafters.chains import Chains
from stoker.worker.runner import Runner, StagedStep
from stoker.worker.verification import Draft, Samples

DEFAULT_DEPTH = 4
DEFAULT_FREE_DEPTH = 10  # For drafts that take no forward pass to make.


class Drafter(ABC):
    max_depth: int
    max_size: int  # A draft's tokens. Above `max_depth`, drafts are trees.
    weight_bytes = 0
    bytes_per_depth = 0  # The weights that are read for each level of a draft.
    catches_up = False  # It takes a sequence's tokens only once it is asked for a draft.
    layers_per_depth = num_target_layers = 0

    def __init__(self) -> None:
        self.chains: Chains | None = None  # The latest drafts, if the device drew them.
        self.attention_layers: list[Attention] = []  # They keep KV in the target's pages.
        self.requests: dict[int, Request] = {}  # By slot.

    def attach(self, target: Runner, capture_graphs: bool) -> None:  # noqa: B027
        """Called once the caches exist, and before the target's graphs are captured."""

    def take_changes(self, plan: Plan) -> None:
        self.requests.update(plan.admitted)

    def expect(self, plan: Plan) -> None:  # noqa: B027
        """Called while the device is busy, if chains will be asked for. Wishes lack new tokens."""

    def draft(self, plan: Plan) -> dict[int, Draft]:
        """By row. Tokens that a request brought itself come before the drafter's own."""
        drafts, wishes, self.chains = {}, {}, None
        for row, wish in plan.wishes.items():
            request = self.requests[wish.slot]
            output = wish.tokens[len(request.prompt_ids) :] if request.draft_ids else ()
            rest = request.draft_ids[len(output) :]
            if rest and request.draft_ids[: len(output)] == list(output):
                drafts[row] = Draft.chain(rest[: wish.depth])
            else:
                wishes[row] = wish
        own = self.propose(list(wishes.values())) if wishes else []
        return drafts | dict(zip(wishes, own, strict=True))

    @abstractmethod
    def propose(self, wishes: list[Wish]) -> list[Draft]: ...

    def follow(self, plan: Plan, step: StagedStep, samples: Samples, sampled: Tensor) -> None:  # noqa: B027
        """Called for every step once it is queued, whether or not it has drafts."""

    def settle(self, samples: Samples) -> None:  # noqa: B027
        """Called once a step's drafts have been verified."""


class ClientDrafter(Drafter):
    """Has no drafts but those that requests bring."""

    def __init__(self, max_depth: int) -> None:
        super().__init__()
        self.max_depth = self.max_size = max_depth

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        return [Draft.chain([]) for _ in wishes]
