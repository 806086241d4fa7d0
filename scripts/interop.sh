# shellcheck shell=bash
# Checks weights, training and logs against Python's libraries, on real models from Hugging Face.
# It also runs the manual's programs, as one of them needs those libraries.

test_interop() {
  local prefix installed=$build_dir/installed
  build interop_driver exported_driver heddle_cli finetune gan gpt iris
  # timm needs torchvision, which conda-forge has only for an older PyTorch. Files are the same under both.
  if [[ $(installer) == pip ]]; then
    prefix=$(environment interop torch==2.13.0 lightning==2.6.6 timm transformers peft safetensors pytest xxhash \
      tensorboard)
  else
    prefix=$(environment interop pytorch=2.13.0 python=3.12 lightning=2.6.6 timm transformers peft safetensors pytest \
      python-xxhash pip)
    # conda-forge's TensorBoard needs another protobuf than that PyTorch.
    "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore 'tensorboard==2.20.*' 'setuptools<81'
  fi
  rm -rf "$installed"
  cmake --install "$build_dir" --prefix "$installed" >/dev/null
  HEDDLE_BIN=$build_dir/bin HEDDLE_PREFIX=$installed CMAKE_PREFIX_PATH=$libtorch PYTHONDONTWRITEBYTECODE=1 \
    "$prefix/bin/python" -m pytest -p no:cacheprovider "$root/tests/interop" "$@"
}
