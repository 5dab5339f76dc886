"""Turns a gRPC request into a generation, by way of the HTTP request that means the same."""

import json

from stagewise_proto.v1 import router_pb2 as pb
from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.generation import Generation
from stagewise_router.api.intake import Intake
from stagewise_router.api.prompt_checks import check_message_count, check_prompt_length
from stagewise_router.api.schemas import MAX_STOP_STRINGS, ChatBody, CompletionBody
from stagewise_router.keys.caller import Caller
from stagewise_router.router import Router


async def generation_from_grpc(router: Router, request: pb.GenerateRequest, caller: Caller) -> Generation:
    """Return the generation for a gRPC call, ready to run."""
    # A gRPC reply has no way to say that `max_tokens` was lowered.
    intake = Intake(router, is_strict=True, caller=caller)
    generation, _ = await intake.on_thread(
        request.ByteSize(), lambda: intake.new_generation(_as_http_body(intake, request))
    )
    return generation


def _as_http_body(intake: Intake, request: pb.GenerateRequest) -> ChatBody | CompletionBody:
    """Validate a gRPC request as an HTTP body.

    Its lists are measured first, since copying one holds the GIL.
    """
    prompt = request.prompt
    given = [field for field in (prompt.text, prompt.token_ids, prompt.messages) if field]
    if len(given) != 1:
        raise ApiError("Give the prompt one of text, token_ids and messages.")
    max_model_len = intake.max_model_len
    if len(request.stop) > MAX_STOP_STRINGS:
        raise ApiError(f"stop has {len(request.stop)} strings. Give at most {MAX_STOP_STRINGS} items.", param="stop")
    # The message's other fields have the names of the HTTP API's options.
    fields: Json = {field.name: value for field, value in request.ListFields() if field.name != "prompt"}
    fields |= {"stop": list(request.stop), "cache_salt": prompt.cache_salt}
    if prompt.messages:
        check_message_count(len(prompt.messages), max_model_len)
        fields["messages"] = [{"role": each.role, "content": each.content} for each in prompt.messages]
        return intake.parse(ChatBody, json.dumps(fields).encode())
    if prompt.token_ids:
        check_prompt_length(len(prompt.token_ids), max_model_len)
    fields["prompt"] = prompt.text or list(prompt.token_ids)
    return intake.parse(CompletionBody, json.dumps(fields).encode())
