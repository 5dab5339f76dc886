"""An image finds its place in the prompt, whatever the chat template makes of a list of parts."""

import pytest

from stagewise_router.text.chat.conversation import ChatFormatError
from support import seeing
from support.drawings import noise, user
from support.image_ring import Prompter, checked

SMALL, LARGE = noise(16, 16), noise(24, 16)
WRITTEN = {4: "<|image_pad|>" * 4, 6: "<|image_pad|>" * 6}
FOUR, SIX = (f"<|vision_start|>{pads}<|vision_end|>" for pads in WRITTEN.values())
EACH_MESSAGE = "{% for m in MESSAGES %}{{ m.role }}: CONTENT;{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.build(tmp_path_factory.mktemp("qwen"), "qwen3_5")


def written(folder, messages, content=None, order="messages"):
    """Return the prompt's text, and its pictures. With `content`, a template writes that for each message."""
    template = content and EACH_MESSAGE.replace("CONTENT", content).replace("MESSAGES", order)
    prompter = Prompter(folder, chat_template=template)
    tokens, images = prompter.write(messages)
    pictures = {checked(picture).digest: picture for picture in (SMALL, LARGE)}
    for image in images:
        around = prompter.tokenizer.decode([tokens[image.start - 1], tokens[image.end]], skip_special_tokens=False)
        assert around == "<|vision_start|><|vision_end|>"
    return prompter.tokenizer.decode(tokens, skip_special_tokens=False), [pictures[image.digest] for image in images]


def test_a_tools_image_is_placed_although_the_template_would_print_it_as_json(folder):
    messages = [{"role": "tool", "content": ["shot", LARGE]}, user(SMALL, "and this")]
    text = f"<s>tool: shot{SIX}<eot>user: {FOUR}and this<eot>assistant:"
    assert written(folder, messages) == (text, [LARGE, SMALL])


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}", "{{ m.content.strip() }}"])
def test_a_template_that_takes_only_strings(folder, content):
    assert written(folder, [user("a", SMALL, "b", LARGE)], content) == (f"user: a{FOUR}b{SIX};", [SMALL, LARGE])


def test_a_template_that_reorders_messages(folder):
    text, pictures = written(folder, [user(SMALL), user(LARGE)], "{{ m.content }}", "messages | reverse")
    assert (text, pictures) == (f"user: {SIX};user: {FOUR};", [LARGE, SMALL])


def test_a_placeholder_in_a_clients_text_is_no_image(folder):
    text = f"<s>user: <|image_pad|> is{FOUR}<|image_pad|><eot>assistant:"
    assert written(folder, [user("<|image_pad|> is", SMALL, "<|image_pad|>")]) == (text, [SMALL])


@pytest.mark.parametrize("content", ["hello", "{{ m.content }}{{ m.content }}"])
def test_an_image_is_never_silently_lost(folder, content):
    with pytest.raises(ChatFormatError, match="leaves out or repeats"):
        written(folder, [user(SMALL)], content)


def test_a_template_that_takes_only_lists_of_parts(folder):
    content = "{% for part in m.content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' "
    content += "else part['text'] }}{% endfor %}"
    messages = [user(SMALL, "a"), {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    assert written(folder, messages, content) == (f"user: {FOUR}a;assistant: b;user: c;", [SMALL])
