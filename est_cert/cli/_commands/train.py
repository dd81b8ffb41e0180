"""``est-cert train``."""

import dataclasses
from typing import Any

from est_cert._base import choices
from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import show_report


def add_to(commands: Any) -> None:
    purpose = "train a network on a named data set, calibrate it and test it"
    parser = flags.add_command(commands, "train", run, purpose)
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


def run(out: str, **options: Any) -> int:
    start_keras()
    from est_cert import studies
    from est_cert.training import Recipe

    names = [field.name for field in dataclasses.fields(Recipe)]
    recipe = Recipe(**{name: options.pop(name) for name in names if name in options})
    return show_report(studies.train_and_calibrate(out, recipe=recipe, **options), out)
