# shellcheck shell=bash
# Builds the conda package. The recipe's test then installs it into a new environment, and trains a program there.

package() {
  local prefix channel=$cache_dir/conda
  ! on_mac || die "the conda package is built on Linux only."
  [[ $(installer) != pip ]] || die "rattler-build comes from conda-forge. Install micromamba, mamba or conda."
  prefix=$(environment package rattler-build=0.63 ccache=4)
  PATH=$prefix/bin:$PATH
  use_ccache
  mkdir -p "$channel"
  # Without --no-build-id, every build has a folder of its own, and ccache misses.
  CPU_COUNT=$(job_count) rattler-build build --recipe "$root/conda/recipe.yaml" --channel conda-forge \
    --output-dir "$channel" --no-build-id --log-style plain "$@" >&2
  echo "$channel"
}
