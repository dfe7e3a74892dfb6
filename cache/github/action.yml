name: Provision libtorch
description: Restore libtorch from the CI cache, fetch what it lacks, save it, and set the build environment.

# With torch, flavour and profile, several values are separated by spaces, and the first of each is the
# build that the outputs and the environment are for. Inputs reach the steps only as variables.
inputs:
  torch:
    description: Versions. Default is the project's lock or settings.
    default: ""
  flavour:
    description: Flavours, such as cu128. Runners have no GPU, so without a lock auto means cpu.
    default: ""
  profile:
    description: full, build, or both.
    default: ""
  nvcc:
    description: true to add the CUDA compiler.
    default: ""
  locked:
    description: true to fail unless libtorch.lock has the builds.
    default: ""
  working-directory:
    description: The project's folder.
    default: .

outputs:
  prefix:
    description: The libtorch prefix.
    value: ${{ steps.environment.outputs.prefix }}
  version:
    description: Its torch version.
    value: ${{ steps.environment.outputs.version }}
  flavour:
    description: Its flavour.
    value: ${{ steps.environment.outputs.flavour }}
  cache-dir:
    description: The cache folder.
    value: ${{ steps.key.outputs.cache-dir }}
  key:
    description: The CI cache's key.
    value: ${{ steps.key.outputs.key }}
  cache-hit:
    description: true if the CI cache had it.
    value: ${{ steps.restore.outputs.cache-hit }}

runs:
  using: composite
  steps:
    - name: Install the provisioner
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/steps.sh" install

    - id: key
      name: Work out the key
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_TORCH: ${{ inputs.torch }}
        INPUT_FLAVOUR: ${{ inputs.flavour }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_NVCC: ${{ inputs.nvcc }}
        INPUT_LOCKED: ${{ inputs.locked }}
      run: bash "$GITHUB_ACTION_PATH/steps.sh" key

    - id: restore
      uses: actions/cache/restore@v5
      with:
        path: ${{ steps.key.outputs.cache-dir }}/provision-v1
        key: ${{ steps.key.outputs.key }}

    - name: Warm the cache
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: bash "$GITHUB_ACTION_PATH/steps.sh" warm

    - if: steps.restore.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: ${{ steps.key.outputs.cache-dir }}/provision-v1
        key: ${{ steps.key.outputs.key }}

    - id: environment
      name: Set the build environment
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: bash "$GITHUB_ACTION_PATH/steps.sh" environment
