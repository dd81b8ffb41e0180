"""Flags, and checks of them, that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from est_cert._base.arguments import FLAGS
from est_cert._base.choices import PIXEL_SCALES, PRESETS, RESIZINGS

DATA_HELP = "a folder with one subfolder for each class, or an .npz file with x and y"
MODEL_HELP = "a .keras, .h5, .onnx or .tflite file, or a SavedModel"
BACKBONE_HELP = (
    "a Keras file from raw pixels to embeddings, a name in keras.applications, or a KerasHub "
    "preset such as hf://facebook/dinov2-small"
)
FILE_HELP = "a file written by est-cert calibrate, or by CalibratedModel.save"
SCORES_HELP = "a .csv, .npz or .npy file with each class's score"
IMAGE_FLAGS = {"pixel_scale", "resize", "image_size"}
COLUMN_FLAGS = {"label_column", "score_columns"}


def add_command(
    commands: Any, name: str, run: Callable[..., int | None], purpose: str
) -> ArgumentParser:
    parser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
    )
    parser.set_defaults(run=run, parser=parser)
    return parser


def refuse(given: Iterable[str], why: str) -> None:
    """A flag that would be ignored is a mistake."""
    for name in given:
        flag = next(flag for (argument, _), flag in FLAGS.get().items() if argument == name)
        raise ValueError(f"{flag} {why}.")


def check_output(out: str, *inputs: str | None, is_folder: bool = False) -> None:
    from est_cert._base.files import writable_file

    if Path(out).resolve() in [Path(name).resolve() for name in inputs if name]:
        raise ValueError(f"{out} is also an input, and would be overwritten. Choose another --out.")
    if not is_folder:
        writable_file(out)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1; got {text!r}")
    return value


class _Calibrations:
    """The registry's keys, read only when needed, so that ``est-cert --help`` stays quick."""

    def __init__(self, more: tuple[str, ...]) -> None:
        self.more = more

    def __iter__(self) -> Iterator[str]:
        from est_cert.calibration import CALIBRATORS

        yield from (*CALIBRATORS, *self.more)


def add_calibration(parser: ArgumentParser, *more: str) -> None:
    shown = "%(choices)s (default temperature; feature_aware if the images may change)"
    parser.add_argument("--calibration", choices=_Calibrations(more), metavar="NAME", help=shown)


def add_out_folder(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="repeats a CPU run (default 0)")


def add_pixel_scale(parser: ArgumentParser, default: str) -> None:
    scales = "; ".join(f"{name}: {meaning}" for name, meaning in PIXEL_SCALES.items())
    parser.add_argument(
        "--pixel-scale", choices=PIXEL_SCALES, help=f"what the model expects. {scales}. {default}"
    )


def add_resize(parser: ArgumentParser, default: str) -> None:
    ways = "; ".join(f"{name}: {meaning}" for name, meaning in RESIZINGS.items())
    parser.add_argument(
        "--resize", choices=RESIZINGS, help=f"as in the model's training. {ways}. {default}"
    )


def add_import(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        metavar="MODULE",
        help="first run this module or .py file, which defines the model's own layers; repeatable",
    )


def add_logits(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--logits", dest="from_logits", action="store_true", help="the model gives logits"
    )


def add_reclassify(parser: ArgumentParser, when: str) -> None:
    purpose = f"for feature_aware: give the class that adapting finds likeliest; {when}"
    parser.add_argument("--reclassify", action="store_true", help=purpose)


def add_class_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--class-names",
        metavar="NAMES",
        help="all the model's classes, in its order: a,b,c or a file with one on each line "
        "(default: the subfolders, in alphabetical order)",
    )
    parser.add_argument(
        "--labels",
        metavar="PATH",
        help="labels that lie apart: a CSV of file and class; for a file of scores, also an .npy "
        "or .npz file, or the images' class folders",
    )


def add_column_flags(parser: ArgumentParser, *, labelled: bool = True) -> None:
    add = parser.add_argument_group("for a file of scores").add_argument
    if labelled:
        add("--label-column", metavar="NAME", help="the header of the true labels")
    add("--score-columns", nargs="+", metavar="NAME", help="in class order; a name may hold *")


def add_saved_model_flags(parser: ArgumentParser) -> None:
    add_pixel_scale(parser, "Needed only if FILE was fitted in Python on scaled pixels.")
    add_resize(parser, "The default is the way that FILE holds.")
    add_import(parser)


def add_model_flags(parser: ArgumentParser) -> None:
    add_pixel_scale(parser, "The default is the images' own scale.")
    add_resize(parser, "The default is bilinear.")
    add_logits(parser)
    add_class_flags(parser)
    parser.add_argument(
        "--image-size", type=count, nargs=2, metavar=("H", "W"), help="if the model takes any size"
    )
    add_import(parser)


def add_witness(parser: ArgumentParser) -> None:
    parser.add_argument("--witness", metavar="BACKBONE", help=f"a second opinion: {BACKBONE_HELP}")


def add_witness_and_multi_label(parser: ArgumentParser) -> None:
    add_witness(parser)
    parser.add_argument(
        "--multi-label",
        action="store_true",
        help="each output is a label of its own; a model that ends in sigmoids says so itself",
    )


def add_size_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--epochs", type=count, metavar="N", help="passes over the training images")
    for part in ("train", "calibration", "test"):
        parser.add_argument(f"--{part}-size", type=count, metavar="N", help=f"{part} images")
    parser.add_argument(
        "--members", dest="n_members", type=count, metavar="N", help="in an ensemble"
    )
    parser.add_argument(
        "--samples", dest="n_samples", type=count, metavar="N", help="for SWAG, dropout and SVI"
    )
    parser.add_argument(
        "--mixed-precision",
        action="store_true",
        help="compute in float16 on a GPU, or bfloat16 on a CPU; logits stay in float32",
    )
    add_seed(parser)


def add_study_flags(parser: ArgumentParser, methods: tuple[str, ...]) -> None:
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="quick (the default): a minute or two; cpu: hours on 2 cores; paper: full size, for "
        "a GPU. The other flags override it.",
    )
    add_out_folder(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="only these of the preset's")
    parser.add_argument("--methods", nargs="+", choices=methods, help="only these")
    add_size_flags(parser)
