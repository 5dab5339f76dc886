"""Finds a draft model, and checks that its token ids mean what the target's do."""

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.text.tokenizer import Tokenizer


def pin_draft_model(name: str, target: Tokenizer) -> pb.ModelSource:
    """Resolve --speculative-model to a folder or a commit. Raise if it has another vocabulary than the target.

    Added tokens may differ, as they do within many families. That costs only a wrong guess now and then.
    """
    try:
        source = files.pin(name)
        own = Tokenizer(files.text_folder(source)).ordinary_tokens()
    except StagewiseError as error:
        raise StagewiseError(f"--speculative-model: {error}") from error
    wanted = target.ordinary_tokens()
    if own != wanted:
        differing = len(wanted.items() - own.items())
        raise StagewiseError(
            f"The draft model {name} has another vocabulary: it has {len(own)} tokens, and {differing} of the served "
            f"model's {len(wanted)} are missing from it or have another id. Choose a small model of the same family, "
            "or leave out --speculative-model."
        )
    return source
