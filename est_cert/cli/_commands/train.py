"""``est-cert train``."""

import dataclasses
from typing import Any

from est_cert._base import choices
from est_cert.cli import _flags as flags
from est_cert.cli._keras_start import start_keras
from est_cert.cli._output import show_report


def add_to(commands: Any) -> None:
    purpose = "train or fine-tune a network, calibrate it and test it"
    parser = flags.add_command(commands, "train", run, purpose)
    add = parser.add_argument
    add(
        "--network",
        metavar="NAME_OR_FILE",
        help=f"{', '.join(choices.NETWORKS)} (default lenet5); or one to fine-tune: a .keras or "
        ".h5 file, a name in keras.applications such as MobileNetV2, or a KerasHub preset such as "
        "hf://timm/resnet18.a1_in1k",
    )
    add("--fine-tune", choices=choices.FINE_TUNINGS, help="which layers train (default head)")
    add("--dataset", choices=choices.TRAINABLE_DATASETS, help="default mnist")
    add("--data", metavar="PATH", help=f"your own images instead: {flags.DATA_HELP}")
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
    add("--class-weight", choices=["balanced"], help="make every class count alike")
    flags.add_class_flags(parser)
    add(
        "--image-size",
        type=flags.count,
        nargs=2,
        metavar=("H", "W"),
        help="for --data (default: the first image's, or 224 224 if that is larger)",
    )
    add("--resize", choices=choices.RESIZINGS, help="how --data gets that size (default bilinear)")
    flags.add_pixel_scale(parser, "Only for a saved model. The default is 0-255.")
    flags.add_import(parser)
    tunings = "; ".join(
        f"for {name}, "
        + ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in own.items())
        for name, own in choices.FINE_TUNINGS.items()
    )
    recipe = parser.add_argument_group("recipe", f"Fine-tuning's defaults: {tunings}.").add_argument
    recipe("--patience", type=flags.count, metavar="N", help="stop after N epochs without a gain")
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
    given = {name: options.pop(name) for name in names if name in options}
    is_pretrained = options.get("network", "lenet5") not in choices.NETWORKS
    defaults = choices.FINE_TUNINGS[options.get("fine_tune", "head")] if is_pretrained else {}
    recipe = Recipe(**defaults | given)
    return show_report(studies.train_and_calibrate(out, recipe=recipe, **options), out)
