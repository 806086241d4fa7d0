# shellcheck shell=bash
# Exports a language model, fine-tunes it in C++, and has Python check the result.

# Prints the folder of an environment with Hugging Face's libraries, on the build's version of PyTorch.
hugging_face_environment() {
  local version
  version=$(libtorch_version)
  if [[ $(installer) == pip ]]; then
    environment finetune "torch==$version" lightning==2.6.6 'transformers==5.*' 'peft==0.18.*'
  else
    environment finetune "pytorch=$version" lightning=2.6.6 python=3.13 transformers=5 peft=0.18
  fi
}

# export_language_model PYTHON: sets model to its name, and folder to where it is exported with adapters.
export_language_model() {
  local has_weights='import sys, huggingface_hub; huggingface_hub.hf_hub_download(sys.argv[1], "model.safetensors")'
  model=HuggingFaceTB/SmolLM2-135M-Instruct
  if ! "$1" -c "$has_weights" "$model" 2>/dev/null; then
    note "$model cannot be had, so the model is distilbert/distilgpt2"
    model=distilbert/distilgpt2
  fi
  folder=$cache_dir/finetune/${model##*/}-$(digest "$1" "$(cat "$root"/examples/{finetune_export.py,alice.txt})")
  [[ -e $folder/.complete ]] && return
  note "exporting $model (once) to $folder"
  "$1" "$root/examples/finetune_export.py" "$model" "$root/examples/alice.txt" "$folder" --lora 8
  touch "$folder/.complete"
}

finetune() {
  local python model folder defaults=()
  build finetune
  python=$(hugging_face_environment)/bin/python
  export PYTHONDONTWRITEBYTECODE=1
  export_language_model "$python"
  has_flag --accelerator "$@" || defaults+=(--accelerator cpu)
  on_mac || has_flag --devices "$@" || defaults+=(--devices 2)
  has_flag --strategy "$@" || defaults+=(--strategy fsdp)
  rm -f "$folder/tuned/adapter_model.safetensors"
  "$build_dir/bin/finetune" "$folder" ${defaults[@]+"${defaults[@]}"} "$@"
  # After --help or a signal there is nothing to check.
  [[ ! -e $folder/tuned/adapter_model.safetensors ]] || "$python" "$root/examples/finetune_check.py" "$model" "$folder"
}
