"""Programs of Paddle 2.x (`.pdmodel`). Only the reference worker imports this module."""

import tempfile
from pathlib import Path

import paddle


def inventory(program: bytes) -> tuple[list[str], list[str]]:
    """The kinds of its ops, and the names of the tensors in its parameter file."""
    blocks = paddle.base.proto.framework_pb2.ProgramDesc.FromString(program).blocks
    types = paddle.base.proto.framework_pb2.VarType
    unsaved = (types.FEED_MINIBATCH, types.FETCH_LIST, types.READER, types.RAW)
    names = [each.name for each in blocks[0].vars if each.persistable and each.type.type not in unsaved]
    return [op.type for block in blocks for op in block.ops], names


def translate(program: bytes) -> bytes:
    """As PIR JSON."""
    with tempfile.TemporaryDirectory() as folder:
        translated = paddle.pir.translate_to_pir(paddle.base.core.ProgramDesc(program))
        paddle.base.core.serialize_pir_program(translated, f"{folder}/model.json")
        return Path(folder, "model.json").read_bytes()
