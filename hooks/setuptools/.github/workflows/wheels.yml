name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.7.1", flavour: cu126 }
          - { torch: "2.9.1", flavour: cpu }
          - { torch: "2.9.1", flavour: cu128 }
          - { torch: "2.13.0", flavour: cu130 }
    steps:
      - uses: actions/checkout@v5
      - id: libtorch
        uses: your-org/libtorch-provisioner/cache/github@main # Your copy of the provisioner.
        with:
          torch: ${{ matrix.torch }}
          flavour: ${{ matrix.flavour }}
          profile: build
          nvcc: "true"
      - name: Build the wheel
        env:
          CACHE_DIR: ${{ steps.libtorch.outputs.cache-dir }}
          LIBTORCH_VERSION: ${{ matrix.torch }}
          LIBTORCH_CUDA_VERSION: ${{ matrix.flavour }}
        # cibuildwheel's container sees this machine's files under /host.
        run: LIBTORCH_HOME="/host$CACHE_DIR" pipx run cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.torch }}-${{ matrix.flavour }}
          path: wheelhouse/*.whl
