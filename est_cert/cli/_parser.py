"""Each command's flags. Nothing heavy is imported, so that ``est-cert --help`` stays quick."""

from typing import Any

from est_cert._base import choices
from est_cert._base.version import VERSION
from est_cert.cli import _flags as flags
from est_cert.cli._flags import Parser, count, fraction

_OF_PIXELS = ("--pixel-scale", "--resize", "--import")
_OF_CLASSES = ("--logits", "--class-names", "--labels")
_OF_MODEL = (*_OF_PIXELS, "--image-size", *_OF_CLASSES)
_OF_TABLES = ("--label-column", "--score-columns")
_OF_SPLITS = ("--train-size", "--calibration-size", "--test-size")
_OF_TRAINING = ("--epochs", *_OF_SPLITS, "--mixed-precision", "--seed")
_OF_SAMPLING = ("--members", "--samples")
_OF_STUDY = ("--preset", "--out", "--scheduler", "--cases", *_OF_TRAINING, *_OF_SAMPLING)
_READING, _PAPERS = "reading your model and data", "the papers' methods"


def build_parser() -> Parser:
    parser = Parser(
        prog="est-cert",
        description="Trustworthy confidence for Keras image classifiers, also under shift.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_demo, _audit, _calibrate, _predict, _monitor, _export, _evaluate, _train, _study):
        add(commands)
    return parser


def _command(commands: Any, name: str, run: str, purpose: str, **fixed: str) -> Parser:
    """``run`` names a function in ``_commands``, which gets the given flags and ``fixed``."""
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser = commands.add_parser(name, help=purpose, description=description)
    parser.set_defaults(run=f"est_cert.cli._commands.{run}", parser=parser, **fixed)
    return parser


def _demo(commands: Any) -> None:
    purpose = "see the whole idea in under a minute"
    parser = _command(commands, "demo", "jobs:run", purpose, job="demo")
    parser.add_argument("--out", default="runs/demo", metavar="DIR", help="default %(default)s")
    parser.add_shared("--seed")


def _audit(commands: Any) -> None:
    purpose = "find out whether a model's confidence can be trusted"
    parser = _command(commands, "audit", "jobs:run", purpose, job="audit")
    add = parser.add
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--data", required=True, help=f"held-out images: {flags.DATA_HELP}")
    add("--new-data", metavar="DATA", help="images from a new source; their labels are optional")
    add("--new-labels", metavar="CSV", help="a table of file and class for --new-data")
    parser.add_shared("--out", "--groups", "--by", "--witness")
    parser.start_section(_READING)
    parser.add_shared(*_OF_MODEL, "--multi-label")
    parser.start_section("how much to test")
    add("--max-images", type=count, metavar="N", help="use at most this many (default 4000)")
    add("--max-minutes", type=float, metavar="M", help="use as many images as fit in this time")
    tested = parser.section.add_mutually_exclusive_group().add_argument
    tested(
        "--corruptions",
        nargs="+",
        metavar="NAME",
        help="test on these (default: five; none with --new-data)",
    )
    tested(
        "--clean-only",
        dest="corruptions",
        action="store_const",
        const=(),
        help="skip the corruptions, which is about 15 times faster",
    )
    add("--severities", nargs="+", type=int, metavar="S", help="from 1 to 5 (default 1 3 5)")
    add(
        "--max-errors",
        nargs="+",
        type=fraction,
        metavar="RATE",
        help="seek abstention thresholds for these error rates (default 0.01 0.05 0.1 0.2)",
    )
    parser.add_shared("--seed")


def _calibrate(commands: Any) -> None:
    purpose = "fit a calibrator to a model, or to a file of its scores, and save it"
    parser = _command(commands, "calibrate", "calibrate:run", purpose)
    add = parser.add
    add("model", metavar="MODEL", help=f"{flags.MODEL_HELP}; or {flags.SCORES_HELP}")
    add("--data", help=f"a model's held-out images: {flags.DATA_HELP}")
    add("--out", required=True, metavar="FILE", help="such as model.estcert")
    parser.add_shared("--calibration", "--groups", "--witness")
    add(
        "--class-mix",
        type=flags.class_mix,
        metavar="SHARES",
        help="the classes' shares where the model will be used: 0.9,0.1 or cat=0.9,dog=0.1; of two "
        "classes, the positive one's is enough. For shift_aware, stable in place of unknown "
        "promises that new batches have the mix of DATA",
    )
    parser.start_section(
        "a threshold that flags one class", "New images reach the aim in 95% of calibrations."
    )
    aim = parser.section.add_mutually_exclusive_group().add_argument
    aim("--sensitivity", type=fraction, metavar="S", help="flag at least this share of positives")
    aim("--specificity", type=fraction, metavar="S", help="pass at least this share of negatives")
    aim("--precision", type=fraction, metavar="P", help="at least this share of flags is right")
    aim(
        "--costs",
        type=float,
        nargs=2,
        metavar=("FALSE_ALARM", "MISS"),
        help="the cheapest threshold at these costs; it has no guarantee",
    )
    parser.add_shared("--positive")
    parser.start_section(_READING)
    parser.add_shared(*_OF_MODEL, "--multi-label", *_OF_TABLES)
    parser.start_section(_PAPERS)
    add("--corruption", nargs="+", metavar="NAME", help="what a method for shift learns from")
    parser.add_shared("--seed")


def _predict(commands: Any) -> None:
    purpose = "write each image's class and calibrated confidence"
    parser = _command(commands, "predict", "predict:run", purpose)
    add = parser.add
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add(
        "source",
        metavar="IMAGES",
        help=f"a folder, one image, or an .npz file; for a calibrator alone, {flags.SCORES_HELP}",
    )
    add("--out", required=True, metavar="CSV", help="the table to write")
    add("--adapt", action="store_true", help="adapt to these images, and estimate their accuracy")
    parser.add_shared("--reclassify")
    add(
        "--abstain-below",
        type=fraction,
        metavar="P",
        help="add a column that marks less confidence",
    )
    add(
        "--coverage",
        type=fraction,
        metavar="P",
        help="add a column with a set of classes that holds the true one with this chance",
    )
    add("--foreign", action="store_true", help="add a column that marks images of no known class")
    parser.start_section("with a few labels, for feature_aware")
    add("--to-label", metavar="CSV", help="pick images at random, for you to fill in their classes")
    add("--n-to-label", type=count, metavar="N", help="how many to pick (default 50)")
    add("--labels", metavar="CSV", help="that file, filled in; it implies --adapt")
    add("--save-adapted", metavar="FILE", help="keep the adapted model, to export or to use again")
    parser.start_section(_READING)
    parser.add_shared(*_OF_PIXELS, "--logits", "--score-columns")


def _monitor(commands: Any) -> None:
    purpose = "estimate the accuracy on a stream of batches, and say when its source changed"
    parser = _command(commands, "monitor", "jobs:monitor", purpose)
    add = parser.add
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add("batches", nargs="+", metavar="BATCH", help="folders or .npz files, in order; no labels")
    add(
        "--min-accuracy",
        type=fraction,
        metavar="A",
        help="exit with status 1 if a window's estimate, or a batch's whole interval, is lower",
    )
    add("--state", metavar="FILE", help="keeps the history from run to run; made if missing")
    add("--out", metavar="DIR", help="a folder for results.json, and a page with a plot")
    parser.add_shared("--json", "--pixel-scale", "--import")


def _export(commands: Any) -> None:
    purpose = "write a calibrated model that runs without est_cert"
    parser = _command(commands, "export", "export:run", purpose)
    add = parser.add
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add("--format", required=True, choices=choices.EXPORT_SUFFIXES)
    add("--out", required=True, metavar="PATH", help="a .keras, .tflite or .onnx file, or a folder")
    add("--with-confidence", action="store_true", help="add a second output, named confidence")
    add("--with-resizing", action="store_true", help="take images of any size, and resize them")
    add("--adapt-to", metavar="IMAGES", help="first adapt to these unlabelled images")
    parser.add_shared("--reclassify")
    parser.start_section(_READING)
    parser.add_shared(*_OF_PIXELS)


def _evaluate(commands: Any) -> None:
    purpose = "score a file of predictions from any framework, or a calibrated model"
    parser = _command(commands, "evaluate", "evaluate:run", purpose)
    add = parser.add
    add(
        "file",
        metavar="FILE",
        help=f"{flags.SCORES_HELP}, or with the predicted class and its confidence; or, with "
        f"--data, {flags.FILE_HELP}",
    )
    add("--data", help=f"new labelled images for a calibrated model: {flags.DATA_HELP}")
    add("--adapt", action="store_true", help="first adapt to DATA, without its labels")
    parser.add_shared("--reclassify", "--groups", "--by", "--positive", "--json")
    add("--all-metrics", action="store_true", help="also the papers' other calibration errors")
    add("--bins", dest="n_bins", type=count, metavar="N", help="for ECE (default 15)")
    parser.start_section(_READING)
    parser.add_shared(*_OF_CLASSES, *_OF_PIXELS, *_OF_TABLES)


def _train(commands: Any) -> None:
    purpose = "train or fine-tune a network, calibrate it and test it"
    parser = _command(commands, "train", "jobs:train", purpose)
    add = parser.add
    add("--data", metavar="PATH", help=f"your images: {flags.DATA_HELP}")
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="in their place (default mnist)")
    add(
        "--network",
        metavar="NAME_OR_FILE",
        help=f"{', '.join(choices.NETWORKS)} (default lenet5); or one to fine-tune: a .keras or "
        ".h5 file, a name in keras.applications such as MobileNetV2, or a KerasHub preset such as "
        "hf://timm/resnet18.a1_in1k",
    )
    add("--fine-tune", choices=choices.FINE_TUNINGS, help="which layers train (default head)")
    parser.add_shared("--calibration", choices=flags.Calibrations("none"))
    parser.add_shared("--out", "--groups", *_OF_TRAINING)
    add("--class-weight", choices=["balanced"], help="make every class count alike")
    parser.start_section(_READING)
    parser.add_shared("--class-names", "--labels", "--import")
    size = "for --data (default: the first image's, or 224 224 if that is larger)"
    parser.add_shared("--image-size", help=size)
    parser.add_shared("--resize", help="how --data gets that size (default bilinear)")
    parser.add_shared("--pixel-scale", help="what a saved model expects (default 0-255)")
    tunings = "; ".join(
        f"for {name}, "
        + ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in own.items())
        for name, own in choices.FINE_TUNINGS.items()
    )
    parser.start_section("recipe", f"Fine-tuning's defaults: {tunings}.")
    add("--patience", type=count, metavar="N", help="stop after N epochs without a gain")
    add("--batch-size", type=count, metavar="N", help="default 64")
    add("--optimizer", choices=("sgd", "adam"), help="default sgd")
    add("--learning-rate", type=float, metavar="RATE", help="default 0.01")
    add("--momentum", type=fraction, metavar="M", help="default 0.9")
    add("--schedule", choices=("inverse_time", "cosine", "steps"), help="default inverse_time")
    add("--flip", action="store_true", help="augment with horizontal flips")
    add("--shift", type=int, metavar="PIXELS", help="augment with shifts of up to this much")
    parser.start_section(_PAPERS)
    add("--method", choices=choices.METHODS, help="how to train and sample (default baseline)")
    parser.add_shared(*_OF_SAMPLING)
    add("--dropout-rate", type=fraction, metavar="P", help="default 0.1; 0.3 for ll_dropout")
    add("--swag-start", type=int, metavar="EPOCH", help="from 0 (default half of the epochs)")
    add("--swag-rate", type=float, metavar="RATE", help="the learning rate from then on")
    add("--corruption", metavar="NAME", help="the surrogate (default contrast; digits: rotation)")
    add(
        "--adversarial-epsilon",
        type=float,
        metavar="E",
        help="also train on fast-gradient-sign images this far away, such as 2.55",
    )


def _study(commands: Any) -> None:
    purpose = "rerun one of the two papers, or the test on natural shifts; a stopped run resumes"
    studies = commands.add_parser("study", help=purpose).add_subparsers(
        required=True, metavar="STUDY"
    )

    purpose = "temperature scaling, ensembles, SWAG and dropout, on three networks"
    parser = _command(studies, "certainty", "jobs:run", purpose, job="certainty_study")
    parser.add_shared(*_OF_STUDY)
    add = parser.add
    add("--methods", nargs="+", choices=choices.CERTAINTY_METHODS, help="only these")
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="default mnist; digits for quick")
    add("--swag-epochs", type=count, metavar="N", help="the last half is averaged")
    add("--seeds", dest="n_seeds", type=count, metavar="N", help="how many repeats")

    purpose = "recalibration on corrupted images"
    parser = _command(studies, "shift", "jobs:run", purpose, job="shift_study")
    parser.add_shared(*_OF_STUDY)
    add = parser.add
    add("--methods", nargs="+", choices=choices.SHIFT_METHODS, help="only these")
    add("--surrogate", metavar="NAME", help="the corruption to calibrate on")
    add("--corruptions", nargs="+", metavar="NAME", help="the corruptions to test on")
    add("--published", metavar="DIR", help="CIFAR-10-C or ImageNet-C, in place of our corruptions")
    add("--model", help=f"study this model, and train nothing: {flags.MODEL_HELP}")
    add("--data", help=f"its held-out images: {flags.DATA_HELP}")
    parser.add_shared(*_OF_MODEL)

    purpose = "the field test: from each source of images to seven kinds of batch from the others"
    parser = _command(studies, "natural", "jobs:run", purpose, job="natural_study")
    add = parser.add
    add("--data", required=True, nargs="+", metavar="FOLDER", help="trees of <domain>/<class>/")
    parser.add_shared("--out", "--witness", "--seed")
    add("--backbone", help=f"{flags.BACKBONE_HELP} (default MobileNetV3, from KerasHub)")
    parser.add_shared("--image-size", help="default 160 160")
    add("--max-images", type=count, metavar="N", help="of each domain (default all)")
    for flag, share in zip(_OF_SPLITS, ("half", "a quarter", "a quarter")):
        parser.add_shared(flag, help=f"of a source (default {share})")
    add("--clean-only", action="store_true", help="skip the methods that need altered images")
