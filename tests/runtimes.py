"""Exports in their stock runtimes, as a user would run them: by name, with their class names."""

import json
import zipfile

import numpy as np

FILE_NAMES = {"keras": "m.keras", "saved_model": "m", "litert": "m.tflite", "onnx": "m.onnx"}


def run_export(path, format, x):
    """The outputs by name, and the class names or None."""
    if format == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        classes = session.get_modelmeta().custom_metadata_map.get("class_names", "null")
        return dict(zip(names, session.run(None, {"images": x}))), json.loads(classes)
    if format == "saved_model":
        import tensorflow as tf

        loaded = tf.saved_model.load(str(path))  # kept, since it owns the variables
        outputs = loaded.signatures["serving_default"](images=tf.constant(x))
        classes = path / "assets.extra" / "class_names.json"
        return outputs, json.loads(classes.read_bytes()) if classes.exists() else None
    if format == "litert":
        from ai_edge_litert.interpreter import Interpreter

        outputs = Interpreter(str(path)).get_signature_runner("serving_default")(images=x)
    else:
        import keras

        model = keras.saving.load_model(path)
        outputs = dict(zip(model.output_names, map(np.asarray, keras.tree.flatten(model(x)))))
    classes = zipfile.is_zipfile(path) and zipfile.Path(path, "class_names.json")
    return outputs, json.loads(classes.read_bytes()) if classes and classes.exists() else None
