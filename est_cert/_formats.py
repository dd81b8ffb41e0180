"""Export formats and their file endings; here so that the command line knows them without Keras."""

EXPORT_SUFFIXES = {"keras": ".keras", "saved_model": "", "litert": ".tflite", "onnx": ".onnx"}
