"""The kinds of file that a user's model can come in."""

from est_cert._base.archives import open_zip
from est_cert._base.files import PathLike, existing_file
from est_cert._base.saving import MANIFEST, load
from est_cert._keras.graph import check_model
from est_cert._keras.model_files import load_keras_model
from est_cert._keras.scorer import Classifier
from est_cert.methods import Predictor


def load_user_model(path: PathLike) -> Classifier:
    """A Keras model, or a predictor that est_cert saved."""
    if existing_file(path).suffix not in (".h5", ".hdf5"):
        with open_zip(path, "a Keras model (.keras or .h5)") as archive:
            is_ours = MANIFEST in archive.namelist()
        if is_ours:
            if not isinstance(saved := load(path), Predictor):
                raise ValueError(
                    f"{path} is already calibrated. Pass the model that it was made from."
                )
            return saved
    return check_model(load_keras_model(path), str(path))
