"""Names that the command line offers. They live here so that `--help` imports nothing heavy."""

NETWORKS = ("lenet5", "vgg16", "resnet50", "resnet20", "small_cnn", "mlp")
TRAINABLE_DATASETS = ("mnist", "fashion_mnist", "cifar10", "digits")
METHODS = ("baseline", "ensemble", "swag", "dropout", "ll_dropout", "svi", "ll_svi", "laplace")
# Which of a pretrained network's layers train, and where the recipe then departs from the default.
_TUNING = {"optimizer": "adam", "schedule": "cosine", "batch_size": 32}
FINE_TUNINGS: dict[str, dict] = {
    "head": _TUNING | {"learning_rate": 0.01, "epochs": 20, "patience": 5},
    "all": _TUNING | {"learning_rate": 0.0001, "epochs": 10, "patience": 3},
}
CERTAINTY_METHODS = ("baseline", "temperature", "ensemble", "swag", "dropout")
SHIFT_METHODS = ("vanilla", "temperature", "ensemble", "dropout", "ll_dropout", "svi", "ll_svi")
PRESETS = ("quick", "cpu", "paper")
EXPORT_SUFFIXES = {"keras": ".keras", "saved_model": "", "litert": ".tflite", "onnx": ".onnx"}
PIXEL_SCALES = {
    "0-255": "raw pixels",
    "0-1": "pixels / 255",
    "signed": "from -1 to 1, as for MobileNet and Inception",
    "imagenet": "standardised by ImageNet's mean and deviation, as for DenseNet and timm",
    "caffe": "BGR less ImageNet's mean, as for VGG and ResNet50",
    "0-65535": "the counts of 16-bit images",
}
RESIZINGS = {
    "bilinear": "as Keras's image_dataset_from_directory does",
    "antialiased": "bilinear with antialiasing, as Pillow and torchvision do",
    "nearest": "as Keras's load_img does",
    "bicubic": "as Keras's loader does with interpolation='bicubic'",
    "crop": "as Keras's loader does with crop_to_aspect_ratio",
    "pad": "as Keras's loader does with pad_to_aspect_ratio",
}
