# shellcheck shell=bash
# Set-up that the scripts here and bench/compare share. Each function does
# nothing where its work is already done, and announces a download before it starts.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/spillway/venv
python=$venv/bin/python
oldest_libtorch=2.11
libtorch=

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

need_apt_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu. Assuming that it has the equivalents of: $*"
    return
  fi
  local package bytes missing=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null) =~ \
      (^|$'\n')installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) && ! command -v sudo >/dev/null; then
    die "packages are missing and there is no sudo; as root, run: apt-get install ${missing[*]}"
  fi

  say "Missing system packages: ${missing[*]}. Updating apt's lists (up to 50 MB)."
  # One broken third-party source fails the update, and seldom matters to the installation.
  as_root apt-get update -qq || say "The update failed. Going on with the lists as they are."
  local install=(apt-get install -qq --no-install-recommends "${missing[@]}")
  bytes=$("${install[@]}" --print-uris | awk '{ sum += $3 } END { printf "%.0f", sum }')
  say "Installing them with apt (about $((bytes / 1000000 + 1)) MB to download)."
  as_root env DEBIAN_FRONTEND=noninteractive "${install[@]}"
}

need_build_tools() {
  need_apt_packages g++ cmake ninja-build pkg-config python3-venv python3-dev ca-certificates \
    libabsl-dev libhwy-dev liburing-dev libxxhash-dev nlohmann-json3-dev \
    libcli11-dev libgtest-dev libgmock-dev libbenchmark-dev
}

# The first prints a package's line of requirements.txt, and the second only its NAME==VERSION.
requirement_of() { grep "^$1==" "$root/scripts/requirements.txt"; }
pin_of() { requirement_of "$1" | cut -d ' ' -f 1; }

# Installs the named packages into the venv, at their versions in requirements.txt.
need_python_packages() {
  # pip is looked for too, because a creation that was interrupted leaves the interpreter alone.
  if [[ ! -x $python || ! -x $venv/bin/pip ]]; then
    say "Creating a Python environment in $venv."
    python3 -m venv "$venv"
  fi
  local name pin size site missing=()
  site=$(venv_site_packages)
  for name; do
    read -r pin _ size < <(requirement_of "$name")
    [[ -d $site/${pin/==/-}.dist-info ]] && continue
    say "Installing $pin with pip into $venv (about $size)."
    missing+=("$pin")
  done
  ((${#missing[@]})) || return 0
  "$python" -m pip install --disable-pip-version-check --no-input \
    --constraint "$root/scripts/requirements.txt" "${missing[@]}"
}

need_python_test_packages() {
  need_python_packages datasets expecttest huggingface_hub lightning_utilities psutil tokenizers transformers
  # All that these would bring besides is a torch, and the user may have one.
  PIP_NO_DEPS=1 need_python_packages accelerate bitsandbytes lightning peft prodigyopt \
    schedulefree torchao torchmetrics trl
}

venv_site_packages() { "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Succeeds if the folder holds a LibTorch that is new enough.
is_usable_libtorch() {
  local version
  version=$(cat "$1"/include/torch/{headeronly,csrc/api/include/torch}/version.h 2>/dev/null |
    awk '$1 == "#define" && $2 ~ /^TORCH_VERSION_(MAJOR|MINOR)$/ { print $3 }' | paste -sd .) || true
  [[ -n $version && -e $1/lib/libtorch_cpu.so ]] &&
    printf '%s\n' "$oldest_libtorch" "$version" | sort --version-sort --check=quiet
}

# Prints the folder of python3's torch, if it has one.
python_libtorch() {
  python3 -c 'import importlib.util as util, os
print(os.path.dirname(util.find_spec("torch").origin))' 2>/dev/null || true
}

need_pinned_libtorch() {
  need_python_packages torch
  libtorch=$(venv_site_packages)/torch
}

# Sets $libtorch to the user's own if there is one, and otherwise to the official wheel's.
need_libtorch() {
  if [[ -n ${LibTorch_ROOT:-} ]]; then
    is_usable_libtorch "$LibTorch_ROOT" ||
      die "LibTorch_ROOT is $LibTorch_ROOT, which holds no LibTorch $oldest_libtorch or later;" \
        "name the folder that has include/ and lib/, or unset it to have one installed"
    libtorch=$(realpath "$LibTorch_ROOT")
  else
    libtorch=$(python_libtorch)
    if [[ -z $libtorch ]]; then
      need_pinned_libtorch
    elif ! is_usable_libtorch "$libtorch"; then
      say "The torch in $libtorch is not a LibTorch $oldest_libtorch or later. Leaving it alone."
      need_pinned_libtorch
    fi
  fi
  say "Using the LibTorch in $libtorch."
}

# One job for each CPU, but no more than there is memory for: compiling against LibTorch takes
# nearly 2 GiB. CMAKE_BUILD_PARALLEL_LEVEL overrides it.
job_count() {
  local file limit_bytes free_mib jobs
  free_mib=$(awk '$1 == "MemAvailable:" { print int($2 / 1024) }' /proc/meminfo)
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit_bytes=$(cat "$file" 2>/dev/null) || continue
    if [[ $limit_bytes != max ]] && ((limit_bytes >> 20 < free_mib)); then
      free_mib=$((limit_bytes >> 20))
    fi
  done
  jobs=$((free_mib / 2048 < $(nproc) ? free_mib / 2048 : $(nproc)))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs > 0 ? jobs : 1))}"
}

# configure PRESET [CMAKE_OPTION...]
configure() {
  local preset=$1 options=()
  shift
  if [[ -n $libtorch ]]; then
    # CMake would otherwise keep the paths of the LibTorch that it found last time.
    options=(-U 'LibTorch_*' "-DLibTorch_ROOT=$libtorch" "-DPython3_EXECUTABLE=$python")
  fi
  say "Configuring the $preset build."
  cmake -S "$root" --preset "$preset" --log-level=WARNING "${options[@]}" "$@" >&2
}

# build PRESET [TARGET...]
build() {
  local preset=$1 jobs
  shift
  jobs=$(job_count)
  say "Building ${*:-everything}, $jobs at a time."
  (cd "$root" && cmake --build --preset "$preset" --parallel "$jobs" --target "${@:-all}") >&2
}

# check_arguments SCRIPT [ARGUMENT...] lets a Python driver refuse its arguments, or print its help,
# before the slow part of the set-up.
check_arguments() {
  "$python" "$@" --check-only
  local argument
  for argument; do
    if [[ $argument == -h || $argument == --help ]]; then exit 0; fi
  done
}
