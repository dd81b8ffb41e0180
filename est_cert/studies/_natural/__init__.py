"""Every calibrator under natural shift: from one source of images to the others."""
