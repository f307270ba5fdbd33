# nightrig's nightly run: resolve and build once, run each job on its own runner, then merge and publish.
# It is set up with repository variables (NIGHTRIG_*) and secrets: see nightrig's docs/actions.md.
# No pull request starts it, so no fork's code reaches a self-hosted runner.
name: nightly

on:
  schedule:
    - cron: "17 13 * * *"
  repository_dispatch:
    types: [backend-commit]
  workflow_dispatch:
    inputs:
      device: {type: string, description: "Devices, with commas"}
      suite: {type: string, description: "Suites, in place of the matrix's"}
      torch: {type: string, description: "nightly, nightly-YYYYMMDD or a version, in place of the matrix's"}
      backend: {type: string, description: "A commit of the backend, to build from source"}
  workflow_call:
    inputs:
      device: {type: string}
      suite: {type: string}
      torch: {type: string}
      backend: {type: string}
    secrets:
      AWS_ACCESS_KEY_ID: {required: false}
      AWS_SECRET_ACCESS_KEY: {required: false}
      NIGHTRIG_NOTIFY: {required: false}

permissions: {}

concurrency:
  group: >-
    nightrig-${{ github.ref }}-${{ inputs.device }}-${{ inputs.suite }}-${{ inputs.torch }}-${{
    inputs.backend || github.event.client_payload.commit }}
  cancel-in-progress: false

defaults:
  run:
    shell: bash

env:
  NOX: ${{ vars.NIGHTRIG_REPOSITORY && '.nightrig/scripts/nox' || 'scripts/nox' }}
  MATRIX: ${{ vars.NIGHTRIG_MATRIX || 'matrix.yaml' }}
  NIGHTRIG_MAX_LEGS: ${{ vars.NIGHTRIG_MAX_LEGS }}
  STORE: ${{ vars.NIGHTRIG_STORE }}

jobs:
  plan:
    name: plan
    if: ${{ !startsWith(github.event_name, 'pull_request') && github.event_name != 'workflow_run' }}
    runs-on: ${{ vars.NIGHTRIG_PLANNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # for the store, when NIGHTRIG_AWS_ROLE is set
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      builds: ${{ steps.plan.outputs.builds }}
      run: ${{ steps.plan.outputs.run }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Get nightrig
        if: vars.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ vars.NIGHTRIG_REPOSITORY }}
          ref: ${{ vars.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - name: Reach the store
        if: vars.NIGHTRIG_AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          role-to-assume: ${{ vars.NIGHTRIG_AWS_ROLE }}
          aws-region: ${{ vars.NIGHTRIG_AWS_REGION || 'us-east-1' }}
      - name: Resolve
        id: plan
        env:
          AWS_ACCESS_KEY_ID: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
          AWS_ENDPOINT_URL: ${{ vars.NIGHTRIG_S3_ENDPOINT }}
          DEVICE: ${{ inputs.device || vars.NIGHTRIG_DEVICE }}
          SUITE: ${{ inputs.suite }}
          TORCH: ${{ inputs.torch }}
          ACTION: ${{ github.event.action }} # A caller may have dispatches of its own.
          BACKEND: >-
            ${{ inputs.backend || github.event.action == 'backend-commit' && github.event.client_payload.commit || '' }}
        run: |
          if [ ! -e "$NOX" ]; then
            echo "::error::Set the repository variable NIGHTRIG_REPOSITORY to nightrig's OWNER/NAME"
            exit 2
          fi
          if [ "$ACTION" = backend-commit ] && [[ ! "$BACKEND" =~ ^[0-9a-f]{40}$ ]]; then
            echo "::error::A backend-commit dispatch needs client_payload.commit, a full commit hash"
            exit 2
          fi
          exec "$NOX" -s cli -- plan --github --out plan --matrix="$MATRIX" --store="$STORE" \
            --device="$DEVICE" --suite="$SUITE" --torch="$TORCH" --backend="${BACKEND:+@$BACKEND}"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: plan-${{ steps.plan.outputs.run }}
          path: plan
          if-no-files-found: error

  # Builds each backend that several jobs need from source, and puts its wheel in the store.
  build:
    name: build for ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.builds != ''
    strategy:
      fail-fast: false
      max-parallel: ${{ fromJSON(vars.NIGHTRIG_MAX_LEGS || '256') }}
      matrix: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }} # zizmor: ignore[unpinned-images] The profile names it, or it is empty.
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
      id-token: write # for the store, when NIGHTRIG_AWS_ROLE is set
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Get nightrig
        if: vars.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ vars.NIGHTRIG_REPOSITORY }}
          ref: ${{ vars.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: plan-${{ needs.plan.outputs.run }}
          path: plan
      - name: Reach the store
        if: vars.NIGHTRIG_AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          role-to-assume: ${{ vars.NIGHTRIG_AWS_ROLE }}
          aws-region: ${{ vars.NIGHTRIG_AWS_REGION || 'us-east-1' }}
          role-duration-seconds: 43200
      - name: Build
        env:
          AWS_ACCESS_KEY_ID: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
          AWS_ENDPOINT_URL: ${{ vars.NIGHTRIG_S3_ENDPOINT }}
          RUNTIME: ${{ matrix.container && 'local' || vars.NIGHTRIG_RUNTIME || 'auto' }}
          JOBS: ${{ matrix.jobs }}
        run: |
          exec "$NOX" -s cli -- build --plan plan --only="$JOBS" \
            --matrix="$MATRIX" --runtime="$RUNTIME" --store="$STORE"

  test:
    name: ${{ matrix.name }}
    needs: [plan, build]
    # A job whose wheel is not in the store builds it, and reports it if that fails.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      max-parallel: ${{ fromJSON(vars.NIGHTRIG_MAX_LEGS || '256') }}
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }} # zizmor: ignore[unpinned-images] The profile names it, or it is empty.
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
      id-token: write # for the store, when NIGHTRIG_AWS_ROLE is set
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Get nightrig
        if: vars.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ vars.NIGHTRIG_REPOSITORY }}
          ref: ${{ vars.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: plan-${{ needs.plan.outputs.run }}
          path: plan
      - name: Reach the store
        if: vars.NIGHTRIG_AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          role-to-assume: ${{ vars.NIGHTRIG_AWS_ROLE }}
          aws-region: ${{ vars.NIGHTRIG_AWS_REGION || 'us-east-1' }}
          role-duration-seconds: 43200
      - name: Run
        env:
          AWS_ACCESS_KEY_ID: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
          AWS_ENDPOINT_URL: ${{ vars.NIGHTRIG_S3_ENDPOINT }}
          RUNTIME: ${{ matrix.container && 'local' || vars.NIGHTRIG_RUNTIME || 'auto' }}
          JOBS: ${{ matrix.jobs }}
          NIGHTRIG_NOTIFY: "" # The report job sends the message, also if this is the only leg.
        # With exec, a cancel reaches nightrig itself, which then removes its containers.
        run: |
          exec "$NOX" -s integration -- --plan plan --only="$JOBS" --out results \
            --matrix="$MATRIX" --runtime="$RUNTIME" --store="$STORE"
      - name: Hand over the results, without cores or unmasked output
        if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          # "Re-run failed jobs" adds an artifact and replaces none. `report` reads them all.
          name: part-${{ needs.plan.outputs.run }}-try${{ github.run_attempt }}-${{ matrix.name }}
          path: |
            results
            !results/**/*.zst
            !results/jobs/*/attempts

  report:
    name: report
    needs: [plan, test]
    if: always()
    runs-on: ${{ vars.NIGHTRIG_PLANNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # for the store, when NIGHTRIG_AWS_ROLE is set
    outputs:
      relay: ${{ steps.relay.outputs.callbacks }}
    steps:
      - name: Require a plan
        if: needs.plan.result != 'success'
        run: |
          echo "::error::Nothing was tested: planning failed, or a pull request started this run"
          exit 3
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Get nightrig
        if: vars.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ vars.NIGHTRIG_REPOSITORY }}
          ref: ${{ vars.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: plan-${{ needs.plan.outputs.run }}
          path: plan
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: part-${{ needs.plan.outputs.run }}-*
          path: parts
      - name: Reach the store
        if: vars.NIGHTRIG_AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          role-to-assume: ${{ vars.NIGHTRIG_AWS_ROLE }}
          aws-region: ${{ vars.NIGHTRIG_AWS_REGION || 'us-east-1' }}
      - name: Merge, judge and publish
        env:
          AWS_ACCESS_KEY_ID: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ vars.NIGHTRIG_AWS_ROLE && env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
          AWS_ENDPOINT_URL: ${{ vars.NIGHTRIG_S3_ENDPOINT }}
          NIGHTRIG_NOTIFY: ${{ secrets.NIGHTRIG_NOTIFY }} # for `notify: [$NIGHTRIG_NOTIFY]` in nightrig.yaml
          RELAY: ${{ vars.NIGHTRIG_RELAY == 'true' && github.event_name == 'schedule' && 'relay.json' || '' }}
          RUN: ${{ needs.plan.outputs.run }}
        # The store's copy of a part comes first, because it has the cores.
        run: |
          exec "$NOX" -s cli -- report ${STORE:+"${STORE%/}/$RUN/parts"} parts --plan plan --out "run-$RUN" \
            --matrix="$MATRIX" --store="$STORE" ${RELAY:+"--relay=$RELAY"}
      - name: Hand over the inputs for PyTorch's relay
        id: relay
        if: ${{ !cancelled() && vars.NIGHTRIG_RELAY == 'true' && github.event_name == 'schedule' }}
        run: |
          if [ -e relay.json ] && [ "$(cat relay.json)" != "[]" ]; then
            echo "callbacks=$(cat relay.json)" >> "$GITHUB_OUTPUT"
          fi
      - name: Keep the report, without cores
        if: always() && needs.plan.result == 'success'
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: run-${{ needs.plan.outputs.run }}-try${{ github.run_attempt }}
          path: |
            run-${{ needs.plan.outputs.run }}
            !**/*.zst

  # Publishes a scheduled night on PyTorch's HUD, if NIGHTRIG_RELAY is true. It runs none of the project's code.
  relay:
    name: relay ${{ matrix.callback.job-name }}
    needs: report
    if: ${{ !cancelled() && needs.report.outputs.relay != '' }}
    strategy:
      fail-fast: false
      matrix:
        callback: ${{ fromJSON(needs.report.outputs.relay || '[{}]') }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      id-token: write # The relay knows the repository by this token.
    steps:
      # This commit of the action ignores triage-verdict. Move the pin forward to send the verdict too.
      - uses: pytorch/test-infra/.github/actions/cross-repo-ci-relay-callback@61a77570f45416dc425c17d4a648376541a84732
        with:
          job-name: ${{ matrix.callback.job-name }}
          event-type: ${{ matrix.callback.event-type }}
          delivery-id: ${{ matrix.callback.delivery-id }}
          status: ${{ matrix.callback.status }}
          conclusion: ${{ matrix.callback.conclusion }}
          test-results: ${{ matrix.callback.test-results }}
          triage-verdict: ${{ matrix.callback.triage-verdict }}
