"""Joins the two halves of a branch in a model of Paddle 2.x.

Those models run each side of an `if` as a block of its own, with no `else`. A `select_input` op then picks between the
two results. An engine needs one op that has both sides.
"""

import dataclasses

from conformance.program.model import Node, Program, Value


def join_branches(program: Program) -> None:
    """Replace each `select_input` between two values with an `if`, in place."""
    for at, node in enumerate(program.nodes):
        if node.kind == "select_input" and len(node.inputs) == 3:
            mask, when_false, when_true = node.inputs
            blocks = [_side(program, when_true), _side(program, when_false)]
            program.nodes[at] = Node("if", [mask], node.outputs, blocks=blocks)


def _side(program: Program, result: Value) -> Program:
    """Return a block that computes `result`."""
    producer = program.producer(result)
    if producer is None or not producer.attributes.get("fake_false_branch"):
        return Program([], [], [result])
    block = producer.blocks[0]
    return dataclasses.replace(block, nodes=list(block.nodes), outputs=[block.outputs[producer.outputs.index(result)]])
