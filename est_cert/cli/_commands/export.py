"""``est-cert export``."""

from typing import Any

from est_cert._base import choices
from est_cert.cli import _flags as flags


def add_to(commands: Any) -> None:
    purpose = "write a calibrated model that runs without est_cert"
    parser = flags.add_command(commands, "export", run, purpose)
    add = parser.add_argument
    add("file", metavar="FILE", help=flags.FILE_HELP)
    add("--format", required=True, choices=choices.EXPORT_SUFFIXES)
    add("--out", required=True, metavar="PATH", help="a .keras, .tflite or .onnx file, or a folder")
    add("--with-confidence", action="store_true", help="add a second output, named confidence")
    add("--adapt-to", metavar="IMAGES", help="first adapt to these unlabelled images")
    flags.add_reclassify(parser, "it goes with --adapt-to")
    flags.add_saved_model_flags(parser)


def run(
    file: str,
    format: str,
    out: str,
    with_confidence: bool = False,
    adapt_to: str | None = None,
    reclassify: bool = False,
    **reading: Any,
) -> None:
    from est_cert.cli import _saved_models as models
    from est_cert.data import open_images

    flags.check_output(out, file, is_folder=format == "saved_model")
    if adapt_to is None:
        flags.refuse([*reading, *["reclassify"] * reclassify], "goes with --adapt-to")
    model = models.load_calibrated(file, adapt_to is not None, reclassify)
    if adapt_to is not None:
        batch = models.observe(model, open_images(adapt_to, labelled=False), **reading)
        if len(batch) < models.FEWEST_TO_ADAPT:
            raise ValueError(
                f"--adapt-to needs at least {models.FEWEST_TO_ADAPT} images, but got {len(batch)}."
            )
        model = model.adapted_to(batch, reclassify=reclassify)
    model.export(out, format, with_confidence)
    outputs = "Its output is named 'probabilities'."
    if with_confidence:
        outputs = "Its outputs are named 'probabilities' and 'confidence'."
    low, high = model.value_range or model.pixel_range_
    print(
        f"Wrote {out}. It takes float32 images of shape {model.image_shape_}, on the scale of "
        f"those it was fitted on ({low:g} to {high:g}). {models.resizing_of(model)} {outputs}"
    )
