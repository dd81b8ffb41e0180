"""Groups of flags that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator

from est_cert._base.choices import PIXEL_SCALES, PRESETS

DATA_HELP = "a folder with one subfolder for each class, or an .npz file with x and y"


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
    shown = "%(choices)s (default temperature)"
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


def add_model_flags(parser: ArgumentParser) -> None:
    add_pixel_scale(parser, "The default is the images' own scale.")
    parser.add_argument(
        "--logits", dest="from_logits", action="store_true", help="the model gives logits"
    )
    parser.add_argument(
        "--class-names",
        metavar="NAMES",
        help="all the model's classes, in its order: a,b,c or a file with one on each line "
        "(default: the subfolders, in alphabetical order)",
    )
    parser.add_argument(
        "--image-size", type=count, nargs=2, metavar=("H", "W"), help="if the model takes any size"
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
