# shellcheck shell=bash
# Runs the image classifier, with Debian's copy of Fashion-MNIST where that can be had.

fashion_mnist_path=usr/share/datasets/fashion-mnist

# has_flag FLAG ARG...
has_flag() {
  local flag=$1 argument
  for argument in "${@:2}"; do
    [[ $argument == "$flag" || $argument == "$flag="* ]] && return
  done
  return 1
}

# Unpacks dataset-fashion-mnist into $1 without root. apt checks the package against the archive's signed index.
unpack_fashion_mnist() (
  local destination=$1 apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)")
  mkdir -p "$(dirname "$destination")" && scratch=$(mktemp -d "$destination.XXXXXX") || exit
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit

  if ! "${apt[@]}" download dataset-fashion-mnist 2>/dev/null; then
    # Container images ship without package lists, and only root may fill the system's.
    mkdir -p lists/partial cache
    apt+=(-o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache")
    "${apt[@]}" update && "${apt[@]}" download dataset-fashion-mnist || exit
  fi
  dpkg-deb -x ./*.deb package && mv -T "package/$fashion_mnist_path" "$destination"
)

# Prints nothing where the program should find or download the data itself.
fashion_mnist_folder() {
  local folder=$cache_dir/debian/fashion-mnist
  if [[ ! -d $folder ]]; then
    if [[ -d /$fashion_mnist_path ]] || ! have apt-get; then return; fi
    note "fetching Debian's dataset-fashion-mnist (once)"
    if ! unpack_fashion_mnist "$folder" >&2; then
      note "apt could not fetch it, so the program will download the data"
      return
    fi
  fi
  echo "$folder"
}

demo() {
  local defaults=() ranks=2 folder
  if on_mac; then ranks=1; fi # several need Linux
  build image_classifier
  has_flag --accelerator "$@" || defaults+=(--accelerator cpu) # "auto" would need two GPUs, where there is any
  has_flag --devices "$@" || defaults+=(--devices "$ranks")
  if ! has_flag --data "$@" && [[ ${*:-} != *cifar10* ]]; then
    folder=$(fashion_mnist_folder)
    [[ -z $folder ]] || defaults+=(--data "$folder")
  fi
  exec "$build_dir/bin/image_classifier" ${defaults[@]+"${defaults[@]}"} "$@"
}
