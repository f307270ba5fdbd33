# nightrig's own tests. They run on GitHub's runners only, so pull requests from forks are safe.
name: checks

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: tests, lint and types
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    # The services need Debian's packages, and an engine of their own inside the container.
    container:
      image: python:3.11-bookworm # zizmor: ignore[unpinned-images]
      options: --privileged --init --volume /var/tmp
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      - name: Take torch's CPU build, which needs no CUDA packages
        run: |
          pip download --quiet --no-deps --dest /opt/torch --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
          echo PIP_FIND_LINKS=/opt/torch >>"$GITHUB_ENV"
      - run: bash .ci/run
