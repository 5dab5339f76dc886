"""Finds out what a chat template can show, by rendering small conversations with it at start-up."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from stagewise_router.text.chat.call_history import with_arguments_as_text
from stagewise_router.text.chat.efforts import EFFORTS, NO_EFFORT
from stagewise_router.text.chat.tagged import TaggedFormat

_Json = dict[str, Any]
# Returns the prompt that a template makes of some messages and variables. It raises if the template refuses them.
Render = Callable[[list[_Json], Mapping[str, Any]], str]

SWITCHES: Final = "thinking", "enable_thinking"  # The variables with which templates turn reasoning on and off.
_TOOLS_VARIABLES: Final = "tools", "xml_tools"  # SmolLM3's first template knows only the second.
_ARGUMENTS: Final = {"probe": "zq_value"}
_PARAMETERS: Final = {"type": "object", "properties": {"probe": {"type": "string", "description": "A text."}}}
_TOOLS: Final = [{"type": "function", "function": {"name": "zq_tool", "description": "A.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class TemplateTraits:
    """What a template does with a conversation. The defaults describe one that needs no help."""

    arguments_as_text: bool = False  # Whether it needs a call's arguments as JSON text, and not as a dict.
    takes_broken_arguments: bool = True  # Whether it takes text for arguments that are not a JSON object.
    needs_short_ids: bool = False
    needs_result_names: bool = False
    shows_calls: bool = True
    shows_several_calls: bool = True  # In one message.
    shows_text_beside_calls: bool = True
    shows_results: bool = True
    shows_results_without_calls: bool = True
    shows_result_ids: bool = True
    quotes_results: bool = False  # Whether it encodes a result as a JSON string.
    shows_reasoning: bool = True
    shows_system: bool = True  # Whether a system message at the start stays in the prompt, whatever follows it.
    shows_several_systems: bool = True  # At the start.
    shows_later_system: bool = True  # Whether a system message in the middle of a conversation stays in its place.
    shows_developer: bool = True  # Wherever it is.
    needs_alternation: bool = False  # Whether user and assistant must take turns, with the user first.
    takes_empty_answers: bool = True


def find_tools_variable(render: Render) -> str | None:
    """Return the variable through which a template lists the tools, or None if it does not list them."""
    for name in _TOOLS_VARIABLES:
        if "zq_tool" in _Prober(render, {name: _TOOLS}).prompt(_user(1)):
            return name
    return None


def takes_tools(render: Render) -> bool:
    """Say whether a template can be given tools without failing, whether or not it lists them."""
    return bool(_Prober(render, {"tools": _TOOLS}).prompt(_user(1)))


def takes_null_type(render: Render) -> bool:
    """Say whether a template can list a tool whose argument may have the type null. Those of Hermes 2 and 3 cannot."""
    parameters = {"type": "object", "properties": {"probe": {"type": ["string", "null"], "description": "A text."}}}
    tool = {"type": "function", "function": {"name": "zq_tool", "description": "A.", "parameters": parameters}}
    return bool(_Prober(render, {"tools": [tool]}).prompt(_user(1)))


def with_list_of_parts(message: _Json) -> _Json:
    """Return a message whose content is a list of parts, as the templates of models that see take it."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def needs_lists_of_parts(render: Render) -> bool:
    """Say whether a template shows a message only if its content is a list of parts, as Idefics3's does."""

    def render_parts(messages: list[_Json], variables: Mapping[str, Any]) -> str:
        return render(list(map(with_list_of_parts, messages)), variables)

    return not shows_conversations(render) and shows_conversations(render_parts)


def shows_conversations(render: Render) -> bool:
    """Say whether a template shows a plain conversation. If it does not, other probes would tell nothing."""
    messages = _user(1), _answer(1), _user(2)
    return _Prober(render, {}).shows(*messages) or _Prober(render, {"tools": _TOOLS}).shows(*messages)


def find_effort_levels(render: Render, tools_variable: str | None, source: str) -> frozenset[str]:
    """Return the reasoning efforts that make a difference to a template. With a mere switch, all of them do."""
    base: _Json = {tools_variable: _TOOLS} if tools_variable and not _Prober(render, {}).prompt(_user(1)) else {}

    def prompt(is_on: bool, **variables: str) -> str:
        return _Prober(render, base | dict.fromkeys(SWITCHES, is_on) | variables).prompt(_user(1))

    can_turn_off = prompt(is_on=False) != prompt(is_on=True)
    off = {NO_EFFORT} if can_turn_off else set()
    prompts = {effort: prompt(is_on=True, reasoning_effort=effort) for effort in EFFORTS}
    fallback = prompt(is_on=True, reasoning_effort="zq_effort")
    levels = {effort for effort, text in prompts.items() if text and text != fallback}
    if not levels - {NO_EFFORT}:
        return frozenset(EFFORTS if can_turn_off or levels else ())
    # What the template does for any other value is a level too. The source names it, or else it is an ordinary one.
    others = [effort for effort in ("medium", "high", "low", *EFFORTS[1:]) if fallback and prompts[effort] == fallback]
    named = [effort for effort in others if f"'{effort}'" in source or f'"{effort}"' in source]
    return frozenset(levels | off | set(named or others[:1]))


def find_traits(render: Render, tools_variable: str | None, chat_format: TaggedFormat | None) -> TemplateTraits:
    """Probe a template, with tools in `tools_variable` if that is given. Without a format, only its calls are."""

    def render_as_requests_do(messages: list[_Json], variables: Mapping[str, Any]) -> str:
        return render(chat_format.for_template(messages) if chat_format else messages, variables)

    prober = _Prober(render_as_requests_do, {tools_variable: _TOOLS} if tools_variable else {})
    prober.arguments_as_text = prober.needs_arguments_as_text()
    if not chat_format:
        return TemplateTraits(arguments_as_text=prober.arguments_as_text)

    shows = prober.shows
    user, answer, second_user = _user(1), _answer(1), _user(2)
    call, result = _calling(1), _result(1)
    one_round = prober.prompt(user, call, result)
    shows_calls = prober.shows_two_rounds(chat_format.tool_parser.start_markers[0])
    before_result = call if shows_calls else answer
    # SmolLM3's template shows a result just as it shows a user's message, and the model then takes it for one.
    hides_results = prober.prompt(user, answer, result) == prober.prompt(user, answer, result | {"role": "user"})
    with_text = prober.prompt(user, call | answer, result)  # Some templates show only the text, and some only the call.
    call_name = call["tool_calls"][0]["function"]["name"]
    long_id = "call_" + "a" * 24
    with_long_ids = user, _calling(1, call_id=long_id), result | {"tool_call_id": long_id}
    nameless_result = {key: value for key, value in result.items() if key != "name"}
    system, second_system = _message("system", 1), _message("system", 2)
    as_user = prober.prompt(system, second_system | {"role": "user"}, user)
    return TemplateTraits(
        arguments_as_text=prober.arguments_as_text,
        takes_broken_arguments=bool(prober.prompt(user, _calling(1, arguments="{"), result)),
        needs_short_ids=bool(one_round) and not prober.prompt(*with_long_ids),
        needs_result_names=bool(one_round) and not prober.prompt(user, call, nameless_result),
        shows_calls=shows_calls,
        shows_several_calls=shows(user, _calling(1, 2), result, _result(2)),
        shows_text_beside_calls=answer["content"] in with_text and call_name in with_text,
        shows_results=shows(user, before_result, result) and not hides_results,
        shows_results_without_calls=shows(user, answer, result, _answer(2), _result(2)),
        shows_result_ids="zqotherid" in prober.prompt(user, before_result, result | {"tool_call_id": "zqotherid"}),
        quotes_results=r"zq\"quote" in prober.prompt(user, before_result, result | {"content": 'zq"quote'}),
        shows_reasoning=prober.shows_reasoning(before_result),
        shows_system=shows(system, user, answer, second_user),
        shows_several_systems=shows(system, second_system, user)
        and prober.prompt(system, second_system, user) != as_user,
        shows_later_system=prober.keeps_in_place("system"),
        shows_developer=prober.keeps_in_place("developer"),
        needs_alternation=not shows(user, second_user) or not shows(user, answer, _answer(2), second_user),
        takes_empty_answers=bool(prober.prompt(user, answer | {"content": ""}, second_user)),
    )


class _Prober:
    """Renders conversations in which every text is a word of its own, and looks for those words in the prompt."""

    def __init__(self, render: Render, variables: _Json) -> None:
        self._render = render
        self._variables = variables
        self.arguments_as_text = False

    def prompt(self, *messages: _Json, **variables: Any) -> str:
        """Return the prompt for some messages, or an empty string if the template refuses them."""
        given = [with_arguments_as_text(each) for each in messages] if self.arguments_as_text else list(messages)
        try:
            return self._render(given, self._variables | variables)
        except Exception:  # A template can fail in any way that Python can.
            return ""

    def shows(self, *messages: _Json) -> bool:
        """Say whether the prompt has each message's text and the name of each of its calls, in their order."""
        prompt = self.prompt(*messages)
        position = 0
        for message in messages:
            for word in message["content"], *(call["function"]["name"] for call in message.get("tool_calls", ())):
                position = prompt.find(word, position)
                if position < 0:
                    return False
        return True

    def needs_arguments_as_text(self) -> bool:
        """Say whether a call's arguments must be JSON text.

        Most templates want a dict. DeepSeek's add the arguments to a string, which fails, and some print them as they
        are, which gives Python's syntax.
        """
        try:
            return repr(_ARGUMENTS) in self._render([_user(1), _calling(1)], self._variables)
        except Exception as error:  # Any other failure is for a real request to report.
            return isinstance(error, TypeError) and "dict" in str(error)

    def shows_two_rounds(self, start_marker: str) -> bool:
        """Say whether calls reach the prompt, and a later one is marked as the first is. DeepSeek-R1's is not."""
        messages = _user(1), _calling(1), _result(1), _calling(2), _result(2)
        if not self.shows(*messages):
            return False
        prompt = self.prompt(*messages)
        starts = [prompt.index(message["content"]) for message in messages if message["content"]]
        first_round, second_round = (prompt[start:end] for start, end in itertools.pairwise(starts))
        return start_marker not in first_round or start_marker in second_round

    def keeps_in_place(self, role: str) -> bool:
        """Say whether messages of a role show where they are: first, after an answer, and last."""
        first, middle, last = (_message(role, number) for number in (1, 2, 3))
        return self.shows(first, _user(1), _answer(1), middle, _user(2), last)

    def shows_reasoning(self, message: _Json) -> bool:
        """Say whether the field for reasoning reaches the prompt, in a message that a result follows."""
        fields = {"reasoning": "zq_thought", "reasoning_content": "zq_thought"}
        return "zq_thought" in self.prompt(_user(1), message | fields, _result(1), **dict.fromkeys(SWITCHES, True))


def _message(role: str, number: int) -> _Json:
    return {"role": role, "content": f"zq_{role}{number}"}


def _user(number: int) -> _Json:
    return _message("user", number)


def _answer(number: int) -> _Json:
    return _message("assistant", number)


def _calling(*numbers: int, call_id: str = "", arguments: Any = _ARGUMENTS) -> _Json:
    """Return a message with a call for each number. Some templates refuse an id that is not nine characters long."""
    calls = [
        {
            "id": call_id or f"zqcallid{each}",
            "type": "function",
            "function": {"name": f"zq_f{each}", "arguments": arguments},
        }
        for each in numbers
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> _Json:
    return {"role": "tool", "content": f"zq_result{number}", "tool_call_id": f"zqcallid{number}", "name": "zq_name"}
