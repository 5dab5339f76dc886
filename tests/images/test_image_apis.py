"""Images through each API's official client, and bad ones beside good requests, on a ring of real processes."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from PIL import ExifTags, Image

from support import drawings, seeing
from support.drawings import data_url, noise, png_chunk, png_header, saved, user
from support.image_chat import QUESTION, body_of, chat, encoded_images
from support.image_host import ImageHost
from support.processes import router
from support.reference import token_ids
from support.seeing import SeeingReference

PICTURE, SCREENSHOT = noise(50, 40), noise(30, 60)
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
# A user's turn with an image, a call, and its result with another.
CONVERSATION = [
    user(PICTURE, QUESTION),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": ["here", SCREENSHOT]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.build(tmp_path_factory.mktemp("llama4"), "llama4")


@pytest.fixture(scope="module")
def host():
    with ImageHost(saved(PICTURE)) as host:
        yield host


@pytest.fixture(scope="module")
def server(folder, stages, host):
    flags = "--limit-mm-per-prompt", '{"images": 10}', "--allowed-media-domains", "images.test", host.address
    with router(folder, stages[:2], *flags, "--served-model-name", "tiny", "--max-model-len", 800) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def expected(server):
    """The text and the prompt's length that chat completions give for the conversation."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
    messages = drawings.for_chat_completions(CONVERSATION)
    reply = client.chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=16)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def with_url(*urls, **options):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return body_of([], **options) | {"messages": [{"role": "user", "content": content}]}


def test_a_tools_image_reaches_the_model(server, folder):
    messages = [user(QUESTION), {"role": "assistant", "content": "a dog"}, CONVERSATION[-1]]
    reference = SeeingReference(folder)
    # The template would print a tool's parts as JSON, so transformers is given one that does not.
    reference.template = reference.processor.tokenizer.chat_template.replace("m.role == 'tool'", "false")
    reference.check(messages, chat(server, messages))


def test_responses_give_what_chat_completions_do(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
    first, second = (
        {"type": "input_image", "image_url": data_url(each), "detail": "auto"} for each in (PICTURE, SCREENSHOT)
    )
    items = [
        {"role": "user", "content": [first, {"type": "input_text", "text": QUESTION}]},
        {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "call_1",
            "output": [{"type": "input_text", "text": "here"}, second],
        },
    ]
    response = client.responses.create(model="tiny", input=items, temperature=0, max_output_tokens=16)
    assert (response.output_text, response.usage.input_tokens) == expected
    assert client.responses.input_tokens.count(model="tiny", input=items).input_tokens == expected[1]

    encoded = encoded_images(server)
    later = client.responses.create(model="tiny", input="and?", previous_response_id=response.id, max_output_tokens=16)
    assert later.usage.input_tokens_details.cached_tokens > expected[1] - 16
    assert encoded_images(server) == encoded


def test_messages_give_what_chat_completions_do(server, host, expected):
    client = anthropic.Anthropic(base_url=server.url, api_key="-")
    first = {"type": "image", "source": {"type": "url", "url": f"{host.url}/picture"}}
    data = base64.b64encode(saved(SCREENSHOT)).decode()
    second = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "here"}, second]}
    messages = [
        {"role": "user", "content": [first, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    reply = client.messages.create(model="tiny", messages=messages, max_tokens=16, extra_body={"temperature": 0})
    assert (reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens) == expected
    assert client.messages.count_tokens(model="tiny", messages=messages).input_tokens == expected[1]

    first["source"]["url"] = f"{host.url}/missing"
    with pytest.raises(anthropic.BadRequestError, match=r"Image 1 .* status 404"):
        client.messages.create(model="tiny", messages=messages, max_tokens=16)


def test_tokenize_gives_the_processors_tokens(server, folder):
    messages = [user("one", PICTURE, SCREENSHOT, "two")]
    reply = server.http.post("/tokenize", json={"messages": drawings.for_chat_completions(messages)})
    assert reply.json()["tokens"] == SeeingReference(folder).prompt(messages)


def test_choices_share_an_image_and_a_turned_photo_is_seen_upright(server):
    upright, exif = noise(44, 30), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = saved(upright.transpose(Image.Transpose.ROTATE_90), "WEBP", lossless=True, exif=exif)
    encoded = encoded_images(server)
    reply = server.http.post("/v1/chat/completions", json=with_url(data_url(on_its_side, "image/gif"), n=3)).json()
    assert encoded_images(server) == encoded + 1
    tokens = [f"token_id:{token}" for token in token_ids(chat(server, [user(upright)]))]
    assert [[each["token"] for each in choice["logprobs"]["content"]] for choice in reply["choices"]] == [tokens] * 3


def test_ten_photos_fit_into_one_body(server):
    photo = data_url(saved(noise(20, 20), "JPEG").ljust(3 << 20, b"\0"))
    reply = server.http.post("/v1/chat/completions", json=with_url(*[photo] * 10))
    assert reply.status_code == 200, reply.text


def test_bad_images_get_a_400_and_harm_no_other_request(server, folder, tmp_path, host):
    (tmp_path / "local.png").write_bytes(saved(PICTURE))
    good = data_url(PICTURE)
    video = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": good}}]}
    refusals = [
        (with_url(*[good] * 11), "has 11 images, over the limit of 10"),
        (with_url(good, data_url(b"nonsense")), "Image 2 of the request cannot be used. It is not a JPEG"),
        (with_url(data_url(saved(PICTURE, "JPEG")[:-200])), "Its file is damaged"),
        (with_url(data_url(png_header(20000, 20000) + png_chunk(b"IDAT", b""))), "too many pixels"),
        (with_url(*[data_url(noise(96, 48))] * 10), "maximum context length is 800 tokens. The images alone have 810"),
        (with_url((tmp_path / "local.png").as_uri()), "local files are not read"),
        (with_url(f"http://localhost:{host.server_port}/picture"), "not among the server's --allowed-media-domains"),
        (with_url(""), "an image needs a URL"),
        (with_url(good, truncate_prompt_tokens=20), "cannot cut a prompt that has images"),
        ({"messages": [video]}, "audio, video and files are not supported"),
    ]
    messages = [user(noise(33, 77), QUESTION)]
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(chat, server, messages, 200)
        for body, message in refusals:
            reply = server.http.post("/v1/chat/completions", content=json.dumps(body))
            assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text
    SeeingReference(folder).check_in_either_precision(messages, bystander.result())
    assert server.status()["recoveries"] == 0
