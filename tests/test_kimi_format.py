"""A folder with Kimi's tiktoken vocabulary and no chat template."""

import base64
import json

import openai
import pytest
import tiktoken

from stagewise_router.tiktoken_vocabulary import PATTERN
from support import tiny
from support.processes import router

MERGES = [b"th", b"the", b" the", b"in", b"12", b"123", b"'s", b"  ", b"\n\n", "狐".encode()[:2], "狐".encode(), b"aB"]
RANKS = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + MERGES)}
MARKERS = {name: len(RANKS) + i for i, name in enumerate(["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"])}
HELLO = [{"role": "user", "content": "hello <|sep|>"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory, stages):
    folder = tiny.build(tmp_path_factory.mktemp("kimi"), vocab_size=len(RANKS) + 256)
    for path in [*folder.glob("tokenizer*"), *folder.glob("chat_template*"), *folder.glob("generation_config*")]:
        path.unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), i) for t, i in RANKS.items()))
    added = {i: {"content": name} for name, i in MARKERS.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with router(folder, stages[:2], "--served-model-name", "k3") as server:
        yield server.ready()


@pytest.mark.parametrize("text", ["in the thin's 1231234 aBaB", "狐狐the狐 é  \n\n   the\t", "a<|open|>the"])
def test_tokens_equal_tiktokens(server, text):
    library = tiktoken.Encoding("k3", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=MARKERS)
    tokens = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == library.encode(text, allowed_special="all")


def test_a_message_that_spells_a_marker_stays_text(server):
    body = {"messages": HELLO, "chat_template_kwargs": {"thinking": False}}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == (
        '<|open|>message role="user"<|sep|>hello <|sep|><|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )
    assert tokens.count(MARKERS["<|sep|>"]) == 4


def test_a_forced_call(server):
    parameters = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
        model="k3",
        messages=HELLO,
        tools=[{"type": "function", "function": {"name": "tide", "parameters": parameters}}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"a": 1})
