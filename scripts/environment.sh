# Sourced by the scripts that set themselves up. `enter FOLDER EXTRAS` makes the virtual environment FOLDER,
# installs this checkout there with those extras, unless that is done, and puts it on the PATH.
# Further arguments go to pip. The caller sets `root` to the checkout. PYTHON picks the interpreter.

# Succeeds if the system's Python can stand in for the given one, and should. Distributions build theirs with
# profile-guided optimization, while pyenv and a plain `make` don't, which costs about a third more time.
system_python_is_faster() {
    local version
    version=$("$1" -c 'import sys, sysconfig
assert "--enable-optimizations" not in sysconfig.get_config_var("CONFIG_ARGS")
print(sys.implementation.cache_tag + sys.abiflags)') &&
        /usr/bin/python3 -c 'import ensurepip, os, sys, sysconfig
assert sys.implementation.cache_tag + sys.abiflags == sys.argv[1]
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' "$version"
} 2>/dev/null

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3 python python3.{14,13,12,11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            if [ -z "${PYTHON:-}" ] && system_python_is_faster "$candidate"; then
                candidate=/usr/bin/python3
            fi
            echo "$candidate"
            return
        fi
        [ -z "${PYTHON:-}" ] || break
    done
    echo "hpcparallel needs Python 3.11 or later. Put one on the PATH, or name it in PYTHON." >&2
    return 1
}

enter() {
    local folder=$1 extras=$2 python wanted
    local stamp="$folder/installed-$extras"
    wanted=$(echo "$root" | cat - "$root"/{setup.cfg,pyproject.toml,hpcparallel/{device,comm/runtime}/*.c} | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Setting up $folder with $extras. This happens once." >&2
        if ! "$folder/bin/python" -m pip --version >/dev/null 2>&1; then
            python=$(find_python)
            "$python" -m venv "$folder" >&2
        fi
        (cd "$root" && "$folder/bin/python" -m pip install -q --disable-pip-version-check -e ".[$extras]" "${@:3}" >&2)
        echo "$wanted" >"$stamp"
    fi
    export PATH="$folder/bin:$PATH"
}

# `emulate_cuda FOLDER` makes CuPy run on the CPU, for the environment FOLDER that was entered. CuPy goes in a
# folder of its own there, so the environment is without it for everything else.
emulate_cuda() {
    local folder=$1/emulated-cuda requirements=$root/tests/emulated_cuda/requirements.txt
    command -v g++ >/dev/null || { echo "CUDA=emulated needs g++." >&2; return 1; }
    if ! cmp -s "$requirements" "$folder/installed"; then
        echo "Setting up $folder. This happens once." >&2
        rm -rf "$folder"
        mkdir -p "$folder/tmp" # pip unpacks there, so that it can move the files rather than copy them
        TMPDIR=$folder/tmp python -m pip install -q --disable-pip-version-check --no-deps --no-compile \
            --target "$folder/packages" -r "$requirements" >&2
        cp "$requirements" "$folder/installed"
    fi
    export EMULATED_CUDA_CACHE=${EMULATED_CUDA_CACHE:-$folder/kernels}
    export PYTHONPATH=$root/tests/startup:$folder/packages${PYTHONPATH:+:$PYTHONPATH}
    export LD_LIBRARY_PATH=$folder/packages/nvidia/cuda_nvrtc/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
