"""A parser whose errors take one line, and the flags that several commands share."""

import argparse
from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from est_cert._base.choices import PIXEL_SCALES, PRESETS, RESIZINGS
from est_cert._base.progress import one_line

DATA_HELP = "a folder with one subfolder for each class, or an .npz file with x and y"
MODEL_HELP = "a .keras, .h5, .onnx or .tflite file, or a SavedModel"
BACKBONE_HELP = (
    "a Keras file from raw pixels to embeddings, a name in keras.applications, or a KerasHub "
    "preset such as hf://facebook/dinov2-small"
)
FILE_HELP = "a file written by est-cert calibrate, or by CalibratedModel.save"
SCORES_HELP = "a .csv, .npz or .npy file with each class's score"


class _Formatter(argparse.HelpFormatter):
    """The usage line names only what is required, or it would push the flags off the screen."""

    def add_usage(self, usage: Any, actions: Any, groups: Any, prefix: Any = None) -> None:
        super().add_usage(usage, [action for action in actions if action.required], [], prefix)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Without abbreviations, a flag that is added later can't break a command.
        options |= {"allow_abbrev": False, "formatter_class": _Formatter}
        super().__init__(argument_default=argparse.SUPPRESS, **options)
        self.section: Any = self

    def start_section(self, title: str, description: str | None = None) -> None:
        """The flags that are added from now on stand under this title."""
        self.section = self.add_argument_group(title, description)

    def add(self, flag: str, choices: Any = None, **options: Any) -> None:
        # Set afterwards, since Python 3.14 would list them at once, and so load the calibrators.
        self.section.add_argument(flag, **options).choices = choices

    def add_shared(self, *flags: str, **changes: Any) -> None:
        for flag in flags:
            self.add(flag, **SHARED[flag] | changes)

    def flags(self) -> dict[tuple[str, object], str]:
        """Each flag, by its Python argument and the value that it sets."""
        named = [action for action in self._actions if action.option_strings]
        return {(action.dest, action.const): action.option_strings[0] for action in named}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"est-cert: error: {one_line(message)}. See {self.prog} --help.\n")


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 1:
            return value
    raise ArgumentTypeError(f"must be from 0 to 1; got {text!r}")


def class_mix(text: str) -> str | list[float] | dict[str, float]:
    if text in ("unknown", "stable"):
        return text
    names, _, shares = zip(*(part.rpartition("=") for part in text.split(",")))
    with suppress(ValueError):
        if not any(names):
            return [*map(float, shares)]
        if all(names) and len(set(names)) == len(names):
            return dict(zip(map(str.strip, names), map(float, shares)))
    raise ArgumentTypeError(
        f"must be each class's share, as in 0.9,0.1 or cat=0.9,dog=0.1; got {text!r}"
    )


class Calibrations:
    """The registry's keys, read only when needed, so that ``est-cert --help`` stays quick."""

    def __init__(self, *more: str) -> None:
        self.more = more

    def __iter__(self) -> Iterator[str]:
        from est_cert.calibration import CALIBRATORS

        yield from (*CALIBRATORS, *self.more)


def _meanings(choices: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {meaning}" for name, meaning in choices.items())


def _flag(help: str, metavar: Any = None, **options: Any) -> dict[str, Any]:
    return {"help": help, "metavar": metavar, **options}


def _switch(help: str, **options: Any) -> dict[str, Any]:
    return {"help": help, "action": "store_true", **options}


SHARED = {
    "--out": _flag("the folder for the results", "DIR", required=True),
    "--seed": _flag("repeats a CPU run (default 0)", "N", type=int),
    "--json": _switch("print the figures as JSON", dest="as_json"),
    "--calibration": _flag(
        "%(choices)s (default temperature; feature_aware if the images may change)",
        "NAME",
        choices=Calibrations(),
    ),
    "--groups": _flag(
        "a column of the table that names each image's patient or other unit. Its images stay "
        "together, and count as one",
        "COLUMN",
    ),
    "--by": _flag("give results for each site, camera or other value of this column", "COLUMN"),
    "--positive": _flag("the class to flag, by name or number (default: class 1 of two)", "CLASS"),
    "--reclassify": _switch("for feature_aware: adapt, and give the class that is then likeliest"),
    "--pixel-scale": _flag(
        f"what the model expects. {_meanings(PIXEL_SCALES)}. Left out, it is taken from a "
        "calibrated file, or found from the model and its answers",
        choices=PIXEL_SCALES,
    ),
    "--resize": _flag(
        f"as in the model's training. {_meanings(RESIZINGS)}. The default is a calibrated file's "
        "own way, or else bilinear",
        choices=RESIZINGS,
    ),
    "--image-size": _flag("if the model takes any size", ("H", "W"), type=count, nargs=2),
    "--logits": _switch("the model gives logits", dest="from_logits"),
    "--class-names": _flag(
        "all the model's classes, in its order: a,b,c or a file with one on each line (default: "
        "the subfolders, in alphabetical order)",
        "NAMES",
    ),
    "--labels": _flag(
        "labels that lie apart: a CSV of file and class; for a file of scores, also an .npy or "
        ".npz file, or the images' class folders",
        "PATH",
    ),
    "--import": _flag(
        "first run this module or .py file, which defines the model's own layers; repeatable",
        "MODULE",
        dest="import_modules",
        action="append",
    ),
    "--witness": _flag(f"a second opinion: {BACKBONE_HELP}", "BACKBONE"),
    "--multi-label": _switch("each output is a label of its own; final sigmoids say so themselves"),
    "--label-column": _flag("in a file of scores, the header of the true labels", "NAME"),
    "--score-columns": _flag("the scores' headers, in class order; * matches", "NAME", nargs="+"),
    "--epochs": _flag("passes over the training images", "N", type=count),
    "--train-size": _flag("training images", "N", type=count),
    "--calibration-size": _flag("calibration images", "N", type=count),
    "--test-size": _flag("test images", "N", type=count),
    "--members": _flag("in an ensemble", "N", type=count, dest="n_members"),
    "--samples": _flag("for SWAG, dropout and SVI", "N", type=count, dest="n_samples"),
    "--mixed-precision": _switch("float16 on a GPU, or bfloat16 on a CPU; logits stay in float32"),
    "--preset": _flag(
        "quick (the default): a minute or two; cpu: hours on 2 cores; paper: full size, for a GPU. "
        "The other flags override it.",
        choices=PRESETS,
    ),
    "--scheduler": _flag("run on this Dask cluster", "ADDRESS"),
    "--cases": _flag("only these of the preset's", "NAME", nargs="+"),
}
