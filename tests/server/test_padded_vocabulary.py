import pytest

from tests.support.servers import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_an_id_past_the_tokenizer_is_a_token_with_no_text(pythia):
    options = {"model": str(pythia), "prompt": "a", "max_tokens": 3, "logit_bias": {"50300": 100}}
    with Server(pythia, "--max-seq-len", "64") as server, server.client() as client:
        for logprobs in (None, 2):
            whole = client.completions.create(**options, logprobs=logprobs)
            *chunks, last = client.completions.create(
                **options, logprobs=logprobs, stream=True, stream_options={"include_usage": True}
            )
            assert whole.choices[0].text + "".join(c.choices[0].text for c in chunks) == ""
            assert whole.usage.completion_tokens == last.usage.completion_tokens == 3
        streamed = [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens]
        assert whole.choices[0].logprobs.tokens == streamed == ["", "", ""]
