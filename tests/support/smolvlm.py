"""Checks real weights that see: SmolVLM, from the Hub."""

import json
from pathlib import Path

import openai
from huggingface_hub import snapshot_download

from support import drawings
from support.drawings import shape, user
from support.image_chat import chat, encoded_images
from support.processes import Server, cached_tokens
from support.reference import TOLERANCE
from support.seeing import SeeingReference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES = [("circle", "red", (640, 320)), ("square", "blue", (400, 400)), ("triangle", "green", (320, 640))]


def download():
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def check_smolvlm(**processor):
    """Compare two stages with transformers, for one image and for several, and ask what the pictures show."""
    reference = SeeingReference(download(), **processor)
    flags = ["--mm-processor-kwargs", json.dumps(processor)] if processor else []
    pictures = [shape(*each) for each in SHAPES]
    with Server("serve", SMOLVLM, "--device", "cpu", "--dtype", "float32", *flags) as server:
        assert len(server.ready().status()["stages"]) == 2
        for messages in [user(pictures[0], "What is this?")], [user(pictures[1], "and", pictures[2], "Compare them.")]:
            completion = chat(server, messages, 16)
            assert completion["usage"]["prompt_tokens"] == len(reference.prompt(messages))
            error = reference.errors(messages, completion).max()
            print(f"The largest error is {error:.6f}.")
            assert error < TOLERANCE

        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        for picture, (kind, colour, _) in zip(pictures, SHAPES, strict=True):
            for question, word in ("What shape is this?", kind), ("What colour is the shape?", colour):
                messages = drawings.for_chat_completions([user(picture, question)])
                reply = client.chat.completions.create(model=SMOLVLM, messages=messages, temperature=0, max_tokens=20)
                assert word in reply.choices[0].message.content.lower()
            usage = reply.model_dump()
            assert cached_tokens(usage) > usage["usage"]["prompt_tokens"] - 32
        assert encoded_images(server) == len(pictures)
