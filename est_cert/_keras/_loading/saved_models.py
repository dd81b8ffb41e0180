"""SavedModels, as frozen graphs. A graph is a program, and a saved file must stay safe to open."""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.files import scratch_folder
from est_cert._base.model_files import GRAPH_FILE
from est_cert._keras._loading.runtimes import Runtime, cast, only

_FROM_JAX = "XlaCallModule"  # this one op holds all that the JAX backend computes
_HARMLESS_STATE = {"Assert", "StatefulPartitionedCall", "If", "While", _FROM_JAX}
_REACHING_OUTSIDE = ("File", "PyFunc", "ImmutableConst", "Debug", "Dataset")
_XLA_EFFECTS = re.compile(
    r' (infeed|outfeed|send|recv|rng[\w-]*)\(|custom_call_target="(?!(?:TopK|Sharding)")([^"]*)'
)


def read(folder: Path) -> bytes:
    """The serving signature as one graph, with its variables turned into constants."""
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    whole = SavedModel.FromString((folder / GRAPH_FILE).read_bytes())
    for function in whole.meta_graphs[0].graph_def.library.function:
        if any(node.op == _FROM_JAX for node in function.node_def):
            _drop_training_steps(function)
    with scratch_folder() as scratch:
        (scratch / GRAPH_FILE).write_bytes(whole.SerializeToString())
        if (folder / "variables").is_dir():
            shutil.copytree(folder / "variables", scratch / "variables")
        loaded = tf.saved_model.load(str(scratch))
    signatures = loaded.signatures
    serve = signatures.get("serving_default") or only(signatures.values(), "signatures")
    frozen = convert_variables_to_constants_v2(serve)
    stored = tf.compat.v1.MetaGraphDef(graph_def=frozen.graph.as_graph_def())
    ends = stored.signature_def["serve"]
    ends.inputs["images"].name = only(frozen.inputs, "inputs").name
    for name, tensor in zip(sorted(serve.structured_outputs), frozen.outputs):
        ends.outputs[name].name = tensor.name
    return stored.SerializeToString()


def _drop_training_steps(function: Any) -> None:
    """On JAX, Keras writes back even the state that predicting leaves as it is, and a gradient."""
    for node in function.node_def:
        node.attr.pop("_gradient_op_type", None)
        if node.op == "AssignVariableOp":
            node.CopyFrom(type(node)(name=node.name, op="NoOp"))


def start(content: bytes) -> Runtime:
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    stored = tf.compat.v1.MetaGraphDef.FromString(content)
    graph, ends = stored.graph_def, stored.signature_def["serve"]
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    for op in {node.op for node in nodes} - _HARMLESS_STATE:
        has_state = getattr(op_def_registry.get(op), "is_stateful", False)
        if has_state or any(word in op for word in _REACHING_OUTSIDE):
            raise _refusal(op)
    modules = [node.attr["module"].s for node in nodes if node.op == _FROM_JAX]
    if any(b"threefry" in module for module in modules):  # JAX draws with plain arithmetic
        raise _refusal("threefry")
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    given = imported.graph.get_tensor_by_name(ends.inputs["images"].name)
    if not (given.dtype.is_floating or given.dtype.is_integer):
        raise ValueError(f"its input is of type {given.dtype.name}, and not pixels")
    serve = imported.prune(given, {name: end.name for name, end in ends.outputs.items()})

    @cache
    def check_modules(shape: tuple[int, ...]) -> None:
        """XLA shows what they would do once it knows the shape, and runs nothing for that."""
        lowered = tf.function(lambda x: serve(x), jit_compile=True).experimental_get_compiler_ir
        if effect := _XLA_EFFECTS.search(lowered(tf.TensorSpec(shape, given.dtype))(stage="hlo")):
            raise _refusal(effect[1] or effect[2])

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        if modules:
            check_modules(images.shape)
        outputs = serve(tf.constant(cast(images, given.dtype.as_numpy_dtype)))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return Runtime(tuple(given.shape), run)


def _refusal(op: str) -> ValueError:
    return ValueError(f"its graph has the op {op}, which is random or does more than compute")
