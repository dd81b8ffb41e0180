"""Loading Keras without TensorFlow's notices."""

import os
import sys
import tempfile


def import_keras_quietly() -> None:
    """TensorFlow prints notices as it loads, which no setting turns off. Show them on failure."""
    with tempfile.TemporaryFile() as notices:
        sys.stderr.flush()
        standard_error = os.dup(2)
        os.dup2(notices.fileno(), 2)
        try:
            import keras

            keras.ops.add(keras.ops.zeros(1), 1)  # the first op loads more libraries
        except BaseException:
            notices.seek(0)
            os.write(standard_error, notices.read())
            raise
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
