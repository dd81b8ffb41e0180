"""The commands and their flags. A flag that is left out takes the Python function's default."""

import argparse
from typing import Any, NoReturn

from est_cert._base import choices
from est_cert._base.progress import one_line
from est_cert._base.version import VERSION
from est_cert.cli import _flags as flags

_MODEL_HELP = "a .keras or .h5 file"
_FILE_HELP = "a file written by est-cert calibrate, or by CalibratedModel.save"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Without abbreviations, a flag that is added later can't break a command.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def flags(self) -> dict[tuple[str, object], str]:
        """Each flag, by its Python argument and the value that it sets."""
        named = [action for action in self._actions if action.option_strings]
        return {(action.dest, action.const): action.option_strings[0] for action in named}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"est-cert: error: {one_line(message)}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="est-cert",
        description="Trustworthy confidence for Keras image classifiers, also under shift.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_demo, _audit, _calibrate, _predict, _export, _evaluate, _train, _study):
        add(commands)
    return parser


def _command(commands: Any, name: str, run: str, purpose: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
    )
    parser.set_defaults(run=run, parser=parser)
    return parser


def _demo(commands: Any) -> None:
    parser = _command(commands, "demo", "_jobs:demo", "see the whole idea in under a minute")
    parser.add_argument("--out", default="runs/demo", metavar="DIR", help="default %(default)s")
    flags.add_seed(parser)


def _audit(commands: Any) -> None:
    purpose = "find out whether a model's confidence can be trusted"
    parser = _command(commands, "audit", "_jobs:audit", purpose)
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--data", required=True, help=f"held-out images: {flags.DATA_HELP}")
    flags.add_out_folder(parser)
    flags.add_model_flags(parser)
    add("--max-images", type=flags.count, metavar="N", help="use at most this many (default 4000)")
    add(
        "--max-minutes",
        type=float,
        metavar="M",
        help="use as many images as fit in about this time",
    )
    tested = parser.add_mutually_exclusive_group().add_argument
    tested("--corruptions", nargs="+", metavar="NAME", help="test on these (default: five)")
    tested(
        "--clean-only",
        dest="corruptions",
        action="store_const",
        const=(),
        help="skip the corruptions, which is about 20 times faster",
    )
    add("--severities", nargs="+", type=int, metavar="S", help="from 1 to 5 (default 1 3 5)")
    add(
        "--max-errors",
        nargs="+",
        type=flags.fraction,
        metavar="RATE",
        help="seek abstention thresholds for these error rates (default 0.01 0.05 0.1 0.2)",
    )
    flags.add_seed(parser)


def _calibrate(commands: Any) -> None:
    purpose = "fit a calibrator to a model, and save both as one file"
    parser = _command(commands, "calibrate", "_models:calibrate", purpose)
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--data", required=True, help=f"held-out images: {flags.DATA_HELP}")
    add("--out", required=True, metavar="FILE", help="such as model.estcert")
    flags.add_calibration(parser)
    add("--corruption", nargs="+", metavar="NAME", help="what surrogate or shift_aware learns from")
    add(
        "--class-mix",
        choices=("unknown", "stable"),
        help="for shift_aware: stable promises that new batches have the class mix of DATA",
    )
    flags.add_model_flags(parser)
    flags.add_seed(parser)


def _predict(commands: Any) -> None:
    purpose = "write each image's class and calibrated confidence"
    parser = _command(commands, "predict", "_models:predict", purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=_FILE_HELP)
    add("images", metavar="IMAGES", help="a folder, one image, or an .npz file")
    add("--out", required=True, metavar="CSV", help="the table to write")
    add("--adapt", action="store_true", help="adapt to these images, and estimate their accuracy")
    add(
        "--abstain-below",
        type=flags.fraction,
        metavar="P",
        help="add a column that marks the images with less confidence",
    )
    flags.add_pixel_scale(parser, "Needed only if FILE was fitted in Python on scaled pixels.")


def _export(commands: Any) -> None:
    purpose = "write a calibrated model that runs without est_cert"
    parser = _command(commands, "export", "_models:export", purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=_FILE_HELP)
    add("--format", required=True, choices=choices.EXPORT_SUFFIXES)
    add("--out", required=True, metavar="PATH", help="a .keras, .tflite or .onnx file, or a folder")
    add("--with-confidence", action="store_true", help="add the confidence as a second output")
    add("--adapt-to", metavar="IMAGES", help="first adapt to these unlabelled images")
    flags.add_pixel_scale(parser, "Needed only for --adapt-to, as in est-cert predict.")


def _evaluate(commands: Any) -> None:
    purpose = "score a file of predictions from any framework"
    parser = _command(commands, "evaluate", "_evaluate:evaluate", purpose)
    add = parser.add_argument
    add(
        "predictions",
        metavar="PREDICTIONS",
        help="an .npz, .npy or .csv file with a label and each class's score, or with the true "
        "label, the predicted label and the confidence",
    )
    add("--logits", dest="from_logits", action="store_true", help="the scores are logits")
    add("--labels", metavar="NPY", help="the labels, if PREDICTIONS is an .npy of scores alone")
    add("--bins", dest="n_bins", type=flags.count, metavar="N", help="for ECE (default 15)")
    add("--json", dest="as_json", action="store_true", help="print the metrics as JSON")


def _train(commands: Any) -> None:
    purpose = "train a network on a named data set, calibrate it and test it"
    parser = _command(commands, "train", "_jobs:train", purpose)
    add = parser.add_argument
    add("--network", choices=choices.NETWORKS, help="default lenet5")
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="default mnist")
    add(
        "--method", choices=choices.METHODS, help="how it is trained and sampled (default baseline)"
    )
    flags.add_calibration(parser, "none")
    add(
        "--corruption", metavar="NAME", help="the surrogate (default contrast; rotation for digits)"
    )
    flags.add_out_folder(parser)
    flags.add_size_flags(parser)
    add("--dropout-rate", type=flags.fraction, metavar="P", help="default 0.1; 0.3 for ll_dropout")
    add("--swag-start", type=int, metavar="EPOCH", help="from 0 (default half of the epochs)")
    add("--swag-rate", type=float, metavar="RATE", help="the learning rate from then on")
    recipe = parser.add_argument_group("recipe").add_argument
    recipe("--batch-size", type=flags.count, metavar="N", help="default 64")
    recipe("--optimizer", choices=("sgd", "adam"), help="default sgd")
    recipe("--learning-rate", type=float, metavar="RATE", help="default 0.01")
    recipe("--momentum", type=flags.fraction, metavar="M", help="default 0.9")
    recipe("--schedule", choices=("inverse_time", "cosine", "steps"), help="default inverse_time")
    recipe("--flip", action="store_true", help="augment with horizontal flips")
    recipe("--shift", type=int, metavar="PIXELS", help="augment with shifts of up to this much")
    recipe(
        "--adversarial-epsilon",
        type=float,
        metavar="E",
        help="also train on fast-gradient-sign images this far away, such as 2.55",
    )


def _study(commands: Any) -> None:
    purpose = "rerun one of the two papers; a run that was stopped resumes"
    studies = commands.add_parser("study", help=purpose).add_subparsers(
        required=True, metavar="STUDY"
    )

    purpose = "temperature scaling, ensembles, SWAG and dropout, on three networks"
    parser = _command(studies, "certainty", "_jobs:certainty_study", purpose)
    flags.add_study_flags(parser, choices.CERTAINTY_METHODS)
    add = parser.add_argument
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="default mnist; digits for quick")
    add("--swag-epochs", type=flags.count, metavar="N", help="the last half is averaged")
    add("--seeds", dest="n_seeds", type=flags.count, metavar="N", help="how many repeats")

    parser = _command(studies, "shift", "_jobs:shift_study", "recalibration on corrupted images")
    flags.add_study_flags(parser, choices.SHIFT_METHODS)
    add = parser.add_argument
    add("--surrogate", metavar="NAME", help="the corruption to calibrate on")
    add("--corruptions", nargs="+", metavar="NAME", help="the corruptions to test on")
    add("--published", metavar="DIR", help="CIFAR-10-C or ImageNet-C, in place of our corruptions")
    add("--model", help=f"study this model, and train nothing: {_MODEL_HELP}")
    add("--data", help=f"its held-out images: {flags.DATA_HELP}")
    flags.add_model_flags(parser)
