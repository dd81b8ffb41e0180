"""``est-cert export``."""

from typing import Any

from est_cert._base.class_names import listed
from est_cert.cli._commands._saved import FEWEST_TO_ADAPT, load_calibrated, of_images, resizing_of
from est_cert.cli._commands._shared import check_output, flag_of, refuse


def run(
    file: str,
    format: str,
    out: str,
    with_confidence: bool = False,
    with_resizing: bool = False,
    adapt_to: str | None = None,
    reclassify: bool = False,
    **reading: Any,
) -> None:
    check_output(out, file, is_folder=format == "saved_model")
    if adapt_to is None:
        refuse([*reading, *["reclassify"] * reclassify], "goes with --adapt-to")
    model = load_calibrated(file, adapt_to is not None, reclassify)
    if adapt_to is not None:
        batch = of_images(model, adapt_to, labelled=False, **reading).outputs
        if len(batch) < FEWEST_TO_ADAPT:
            raise ValueError(
                f"--adapt-to needs at least {FEWEST_TO_ADAPT} images, but got {len(batch)}."
            )
        model = model.adapted_to(batch, reclassify=reclassify)
    model.export(out, format, with_confidence, with_resizing=with_resizing)
    low, high = model.value_range or model.pixel_range_
    images = (
        f"of shape {model.image_shape_}, on the scale of those it was fitted on ({low:g} to "
        f"{high:g}). {resizing_of(model)}"
    )
    if with_resizing:
        images = "of any size, from 0 to 255."
    order = f", in the order {listed(model.class_names)}" if model.class_names else ""
    outputs = f"It gives 'probabilities'{order}" + (
        "; then 'confidence'." if with_confidence else "."
    )
    print(f"Wrote {out}. It takes float32 images {images} {outputs}")
    if adapt_to is not None:
        print(f"Its confidence is for images from the source of {adapt_to}, and no others.")
    if point := model.calibrator_.operating_point_:
        print(f"A further output, 'flag', is 1 for {flag_of(point, model.class_names)}")
