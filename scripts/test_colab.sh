#!/usr/bin/env bash
# Installs Colab's versions and keras-hub into .venv-colab, and runs the tests that depend most on
# them. It downloads one pretrained model from Hugging Face.
source "$(dirname "$0")/_environment.sh"
install_into_venv "[hub,onnx]" .venv-colab .ci/colab.txt
python -c "import keras_hub"  # or its tests would skip
pytest tests/colab tests/keras_plumbing/test_{fast_cpu,model_files}.py \
    tests/model/test_deployment.py::test_a_batch_with_as_many_images_as_classes_is_no_different \
    tests/model/test_other_runtimes.py::test_lora_and_int8_layers_are_run_saved_and_exported_as_they_predict \
    tests/calibration/test_contract.py tests/data/test_{tables,predictions}.py \
    "tests/test_notebooks.py::test_it_runs_at_a_small_size_and_shows_pictures[1_calibrate_your_model]"
