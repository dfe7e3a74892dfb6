# Include this file, and give a job `extends: .libtorch`. The project needs a libtorch.lock.
#
# PROVISIONER is a direct reference: a git URL, or the path of a wheel. The build is selected by the
# usual variables, such as LIBTORCH_CUDA_VERSION and PROVISION_NVCC. None of them is run as code.
.libtorch:
  variables:
    LIBTORCH_HOME: $CI_PROJECT_DIR/.cache/libtorch
    PIP_CACHE_DIR: $CI_PROJECT_DIR/.cache/pip
    PROVISION_LOCKED: "1"
  cache:
    # GitLab needs the key before any command runs, so the lock stands in for `provision cache key`.
    key:
      files: [libtorch.lock]
      prefix: libtorch-$CI_JOB_NAME_SLUG
    paths: [.cache/libtorch/provision-v1, .cache/pip]
  before_script:
    - python3 -m venv .cache/provisioner
    - .cache/provisioner/bin/pip install --quiet -- "${PROVISIONER:?set it to the git URL or wheel of the provisioner}"
    - mkdir -p .cache/bin && ln -sf ../provisioner/bin/provision .cache/bin/provision
    - export PATH="$PWD/.cache/bin:$PATH"
    - provision cache warm
    - provision cache prune --ci --force
    - libtorch_environment=$(provision emit env)
    - eval "$libtorch_environment"
