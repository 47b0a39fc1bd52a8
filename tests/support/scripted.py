"""A chat model that recites scripts. The last character of a conversation chooses which.

Its tokenizer spells all text in bytes, but has further tokens for the pieces of each script, and
each token predicts the next piece.
"""

import itertools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.texts import save_successor_weights

END = "<|end|>"
SPECIAL = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|aside|>", END)

PLAIN, THINK, CALLS, PATCH, ENDLESS, NAMESPACED = "123456"
SCRIPTS = {
    PLAIN: ["Hello", "<|aside|>", " there", ", Zürich", END],
    THINK: ["<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " four.", END],
    CALLS: [
        *("Checking", ".\n", "<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"city'),
        *('": "Zürich", "days"', ": 2}}\n", "</tool_call>", "\n<tool", '_call>{"name": "clock"'),
        *(', "arguments": {}}</tool_', "call>", END),
    ],
    PATCH: ['<tool_call>{"name": "patch", "arguments": {"input": "+a', '\\n-b"}}</tool_call>', END],
    ENDLESS: [" on", " and", " on"],
    NAMESPACED: ['<tool_call>{"name": "home__clock"}</tool_call>', END],
}
TEMPLATE = """\
{% if tools %}<system>Answer in <tool_call> tags: {{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif %}
<{{ message.role }}>
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|end|>
{% endfor %}
{% if add_generation_prompt %}
<assistant>{{ reasoning_effort }}{{ '(no thinking)' if enable_thinking is false }}
{{- messages[-1].content[-1] }}{% endif %}"""


def save_scripted_model(folder):
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spelled(piece):
        return spell.pre_tokenize_str(piece)[0][0]

    pieces = [spelled(piece) for script in SCRIPTS.values() for piece in script]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces])
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer, backend.decoder = spell, decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, special=True) for token in SPECIAL])
    backend.save(str(folder / "tokenizer.json"))

    successors = [ids[END]] * 320
    for cue, script in SCRIPTS.items():
        for piece, following in itertools.pairwise([cue, *script]):
            successors[ids[spelled(piece)]] = ids[spelled(following)]
    save_successor_weights(folder, successors, eos_id=ids[END], num_heads=5)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
