# Virtualenvs for ./dev and .ci/run. Source it from the root of the checkout.

# Without cached bytecode, each of the many test processes would compile TensorFlow again.
unset PYTHONDONTWRITEBYTECODE

# TensorFlow:Keras:Python. The oldest of each, a set between, and the newest of each.
OLDEST=2.16:3.10:3.9
SUPPORTED="$OLDEST 2.19:3.13:3.12 2.22:3.16:3.14"

# environment DIR PYTHON REQUIREMENT...: makes DIR, and installs unless it already has.
environment() {
  local dir=$1 python=$2 stamp
  shift 2
  stamp=$dir/installed-$({ echo "$PWD $*"; cat pyproject.toml; } | cksum | cut -d' ' -f1)
  [ -e "$stamp" ] && return
  echo "Setting up $dir. This happens once, and can take minutes." >&2
  [ -x "$dir/bin/pip" ] || "$python" -m venv "$dir" || return
  if command -v uv >/dev/null; then
    uv pip install --quiet --python "$dir/bin/python" "$@" || return
  else
    "$dir/bin/python" -m pip install --quiet "$@" || return
  fi
  touch "$stamp"
}

# conda_tool DIR PACKAGE: installs a program from conda-forge.
conda_tool() {
  [ -d "$1/conda-meta" ] && return
  command -v micromamba >/dev/null || { echo "Install $2, or micromamba to fetch it." >&2; return 1; }
  micromamba create --quiet --yes --prefix "$PWD/$1" --channel conda-forge "$2" >&2
}

# find_python VERSION: prints the path of that Python, from PATH, pyenv or conda-forge.
find_python() {
  local candidate
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
  done
  conda_tool ".tools/python$1" "python=$1" && echo "$PWD/.tools/python$1/bin/python"
}

# test_on TENSORFLOW:KERAS:PYTHON PYTEST_ARGUMENT...
test_on() {
  local tensorflow keras version python
  IFS=: read -r tensorflow keras version <<<"$1"
  local dir=.venv-tf$tensorflow-py$version
  shift
  python=$(find_python "$version") || return
  environment "$dir" "$python" -e '.[test]' \
    "tensorflow==$tensorflow.*" "tf-keras==$tensorflow.*" "keras==$keras.*" || return
  echo "TensorFlow $tensorflow and Keras $keras on Python $version"
  "$dir/bin/python" -m pytest -n 2 -q "$@"
}
