#!/bin/sh
# install.sh gateway|cpu|migraphx FOLDER: make an image's virtual environment. Run it in the project, with uv on PATH.
set -eu
target=$1 folder=$2
export VIRTUAL_ENV="$folder" UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
python -m venv --without-pip "$folder"

case $target in
gateway) uv pip install --excludes docker/engine-only.txt '.[redis,tracing]' ;;
cpu) uv pip install '.[redis,tracing]' ;;
migraphx)
    # AMD builds each release's provider for one ONNX Runtime. Its packages come from its own repository alone.
    rocm=10.1.0 amd=https://stable.repo.amd.com/rocm
    uv pip install '.[redis,tracing]' onnxruntime==1.29.0
    uv pip install --default-index $amd/whl-next/ "rocm[libraries,device-$GPU_TARGET]==$rocm"
    uv pip install --default-index $amd/migraphx/whl-next/ "migraphx==2.18.0+rocm$rocm" "migraphx-libs==2.18.0+rocm$rocm"
    uv pip install --default-index $amd/onnxruntime/whl-next/ --no-deps "onnxruntime-ep-migraphx==1.0.0+rocm$rocm"
    # The wheel holds the library only under its full version, and the loader looks for its soname.
    cd "$folder"/lib/python3.*/site-packages/onnxruntime/capi
    ln -sf libonnxruntime.so.1.29.0 libonnxruntime.so.1
    ;;
*) echo "unknown target $target" >&2 && exit 2 ;;
esac
