"""One prompt's sequences: `n` choices, each a request of its own or one of the best of more."""

from collections.abc import Sequence

from stoker.api.generation import Generation
from stoker.core.request import Request
from stoker.core.sampling import SamplingParams
from stoker.text.tokenizer import Tokenizer


def make_choices(
    requests: Sequence[Request],
    params: SamplingParams,
    tokenizer: Tokenizer | None,
    *,
    arrival_time: float,
    streaming: bool,
    markup: tuple[str, ...] = (),
) -> Sequence[Generation]:
    """The generations that the caller reads. What has to be submitted is their `running`."""

    def make(request: Request) -> Generation:
        return Generation(
            request,
            params,
            tokenizer,
            arrival_time=arrival_time,
            streaming=streaming,
            markup=markup,
        )

    running = list(map(make, requests))
    if len(running) == 1:
        return running
    choices = running
    if len(running) > params.n:
        choices = list(map(make, requests[: params.n]))
        for generation in running:
            generation.winners = choices
    for generation in (*running, *choices):
        generation.siblings = running
    return choices
