"""The report's own figures on MNIST (its tables 2 to 6). Its ensemble times are per member."""

FIGURES = (
    *("nll", "brier", "ece", "aece", "amce"),
    *("accuracy", "training_seconds", "prediction_seconds"),
)

PUBLISHED = {
    ("lenet5", "baseline"): (0.30, 0.14, 0.030, 0.027, 0.11, 0.91, 8, 2),
    ("lenet5", "temperature"): (0.30, 0.14, 0.0050, 0.0052, 0.053, 0.91, 3, 3),
    ("lenet5", "ensemble"): (0.25, 0.12, 0.039, 0.039, 0.12, 0.91, 2, 3),
    ("lenet5", "swag"): (0.38, 0.13, 0.049, 0.050, 0.23, 0.92, 108, 84),
    ("vgg16", "baseline"): (0.35, 0.16, 0.025, 0.025, 0.090, 0.89, 40, 19),
    ("vgg16", "temperature"): (0.22, 0.10, 0.0051, 0.0064, 0.050, 0.93, 39, 18),
    ("vgg16", "ensemble"): (0.22, 0.093, 0.079, 0.079, 0.22, 0.92, 39, 19),
    ("vgg16", "swag"): (0.16, 0.050, 0.020, 0.020, 0.25, 0.97, 384, 246),
    ("resnet50", "baseline"): (0.31, 0.15, 0.012, 0.012, 0.085, 0.90, 80, 19),
    ("resnet50", "temperature"): (0.81, 0.38, 0.031, 0.032, 0.068, 0.73, 88, 23),
    ("resnet50", "ensemble"): (0.25, 0.091, 0.15, 0.15, 0.30, 0.96, 111, 39),
}
