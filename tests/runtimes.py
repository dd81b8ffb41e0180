"""Exports in their stock runtimes, as a user would run them: by name, with their class names."""

import json
import zipfile

import numpy as np

FILE_NAMES = {"keras": "m.keras", "saved_model": "m", "litert": "m.tflite", "onnx": "m.onnx"}


def run_export(path, format, x):
    """The outputs by name, and the class names or None."""
    return started(path, format)(x), metadata_of(path, format, "class_names")


def started(path, format):
    """A function from images to the outputs by name."""
    if format == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda x: dict(zip(names, session.run(None, {"images": x})))
    if format == "saved_model":
        import tensorflow as tf

        loaded = tf.saved_model.load(str(path))  # kept, since it owns the variables
        return lambda x: loaded.signatures["serving_default"](images=tf.constant(x))
    if format == "litert":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path)).get_signature_runner("serving_default")
        return lambda x: runner(images=x)
    import keras

    model = keras.saving.load_model(path)
    return lambda x: dict(zip(model.output_names, map(np.asarray, keras.tree.flatten(model(x)))))


def metadata_of(path, format, name):
    if format == "onnx":
        import onnx

        entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        return json.loads(entries.get(name, "null"))
    folder = path / "assets.extra" if format == "saved_model" else zipfile.Path(path)
    file = folder / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else None
