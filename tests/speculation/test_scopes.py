"""One tenant's outputs never become another's drafts."""

from stoker.core.config import EngineConfig
from stoker.core.request import Request, Sender
from stoker.core.speculative import NGramDecodingConfig
from stoker.engine.startup import start_engine
from tests.support.fake_worker import Transcript
from tests.support.tritonserver import save_counting_model


def test_recent_outputs_are_drafted_only_within_their_scope(tmp_path, free_drafts):
    model, drafting = save_counting_model(tmp_path), NGramDecodingConfig()
    engine = start_engine(EngineConfig(model=model, device="cpu", speculative_config=drafting))
    transcript = Transcript(engine)
    for number, scope in enumerate([b"a", b"b", b"a"]):
        transcript.run([Request(number, [1], 20, sender=Sender(cache_scope=scope * 32))])
    drafted = [finish.num_drafted_tokens > 0 for finish in transcript.finishes.values()]
    assert drafted == [False, False, True]
    engine.close()
