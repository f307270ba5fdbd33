# nightrig's gate: tests a pull request with the last night's locks, and is red only for what got worse.
# Require the check "gate". nightrig's docs/actions.md has the set-up, and two settings that forks need.
name: pull request

# With this event, GitHub gives a fork's run no secrets and no OIDC token, so it cannot write to the store.
on: pull_request

permissions: {}

concurrency:
  group: nightrig-gate-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # GitHub passes no variables to a fork's run. To test forks, write the values here.
  NIGHTRIG_REPOSITORY: ${{ vars.NIGHTRIG_REPOSITORY }}
  NIGHTRIG_REF: ${{ vars.NIGHTRIG_REF }}
  MATRIX: ${{ vars.NIGHTRIG_MATRIX || 'matrix.yaml' }}
  NIGHTRIG_MAX_LEGS: ${{ vars.NIGHTRIG_MAX_LEGS }}
  DEVICE: ${{ vars.NIGHTRIG_DEVICE }}
  RUNTIME: ${{ vars.NIGHTRIG_RUNTIME || 'auto' }}
  # What the pull request replaces. It is checked out in the folder `change`.
  CHANGE: ${{ vars.NIGHTRIG_CHANGE || '--backend change' }}
  # More options for each job, such as `--budget 15m`.
  OPTIONS: ${{ vars.NIGHTRIG_GATE_OPTIONS }}
  FORK: ${{ github.event.pull_request.head.repo.full_name != github.repository }}

jobs:
  # A run belongs to one commit, and each push starts a new run. So this approves just that commit.
  approve:
    name: approve a fork's commit
    if: github.event.pull_request.head.repo.full_name != github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    environment: nightrig-forks
    permissions:
      actions: read # to see who approved this run
    steps:
      # GitHub lets a job through at once if its environment has no required reviewers.
      - name: Check that a reviewer approved this run
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          approvals=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/approvals" \
            --jq 'map(select(.state == "approved")) | length')
          if [[ ! "$approvals" =~ ^[1-9] ]]; then
            echo "::error::Nobody approved this commit. Give the environment nightrig-forks required reviewers"
            exit 1
          fi

  plan:
    name: plan
    needs: approve
    if: >-
      ${{ !cancelled() && (needs.approve.result == 'success'
      || github.event.pull_request.head.repo.full_name == github.repository) }}
    runs-on: ${{ vars.NIGHTRIG_PLANNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    permissions:
      contents: read
      actions: read # for the nightly workflow's artifacts
      id-token: write # to read the store, when NIGHTRIG_AWS_ROLE is set
    env:
      STORE: ${{ github.event.pull_request.head.repo.full_name == github.repository && vars.NIGHTRIG_STORE || '' }}
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      builds: ${{ steps.plan.outputs.builds }}
      run: ${{ steps.plan.outputs.run }}
    steps:
      - name: Get the matrix and settings, without the change
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - name: Get nightrig
        if: env.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ env.NIGHTRIG_REPOSITORY }}
          ref: ${{ env.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - name: Get the change, merged into its base
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.sha }} # This is fixed when the run starts. A branch could move after the approval.
          path: change
          fetch-depth: 0 # A build may take its version from a git tag.
          submodules: recursive
          persist-credentials: false
      - name: Reach the store
        if: env.STORE && vars.NIGHTRIG_AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          role-to-assume: ${{ vars.NIGHTRIG_AWS_ROLE }}
          aws-region: ${{ vars.NIGHTRIG_AWS_REGION || 'us-east-1' }}
      - name: Without the store, get the last nights from the nightly workflow
        if: ${{ !env.STORE }}
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          shopt -s nullglob
          runs=$(gh run list --workflow nightly.yml --event schedule --status completed --limit 3 \
            --json databaseId --jq '.[].databaseId')
          for run in $runs; do
            gh run download "$run" --pattern 'run-*' --dir nights || echo "The workflow run $run has no report"
          done
          for night in nights/run-*; do mv "$night" "nights/${night#nights/run-}"; done
      - name: Put the change into the last night's locks
        id: plan
        env:
          AWS_ACCESS_KEY_ID: >-
            ${{ env.STORE && (vars.NIGHTRIG_AWS_ROLE && env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID) }}
          AWS_SECRET_ACCESS_KEY: >-
            ${{ env.STORE && (vars.NIGHTRIG_AWS_ROLE && env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY) }}
          AWS_ENDPOINT_URL: ${{ vars.NIGHTRIG_S3_ENDPOINT }}
        run: |
          nox="${NIGHTRIG_REPOSITORY:+.nightrig/}scripts/nox"
          if [ ! -e "$nox" ]; then
            echo "::error::Set NIGHTRIG_REPOSITORY, at the top of this workflow, to nightrig's OWNER/NAME"
            exit 2
          fi
          read -ra change <<< "$CHANGE"
          exec "$nox" -s cli -- plan --against latest "${change[@]}" --github --out plan \
            --matrix="$MATRIX" --device="$DEVICE" --store="${STORE:-nights}"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: gate-plan-${{ steps.plan.outputs.run }}
          path: plan
          if-no-files-found: error

  # From here on no job has keys. The folder `wheels` takes the place of the store.
  build:
    name: build for ${{ matrix.name }}
    needs: plan
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.builds != '' }}
    strategy:
      fail-fast: false
      max-parallel: ${{ fromJSON(vars.NIGHTRIG_MAX_LEGS || '256') }}
      matrix: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }} # zizmor: ignore[unpinned-images] The profile names it, or it is empty.
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
    steps:
      - name: Get the matrix and settings, without the change
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - name: Get nightrig
        if: env.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ env.NIGHTRIG_REPOSITORY }}
          ref: ${{ env.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: gate-plan-${{ needs.plan.outputs.run }}
          path: plan
      - name: Build
        env:
          RUNTIME: ${{ matrix.container && 'local' || env.RUNTIME }}
          JOBS: ${{ matrix.jobs }}
        run: |
          # A fork's builds must not get into the cache that later nights use.
          if [ "$FORK" = true ]; then export NIGHTRIG_CACHE="$RUNNER_TEMP/nightrig-cache"; fi
          exec "${NIGHTRIG_REPOSITORY:+.nightrig/}scripts/nox" -s cli -- build --plan plan --only="$JOBS" \
            --matrix="$MATRIX" --runtime="$RUNTIME" --store wheels
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: gate-wheels-${{ needs.plan.outputs.run }}-try${{ github.run_attempt }}-${{ matrix.name }}
          path: wheels

  test:
    name: ${{ matrix.name }}
    needs: [plan, build]
    # A job whose wheel was not built builds it, and reports it if that fails.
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
    steps:
      - name: Get the matrix and settings, without the change
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - name: Get nightrig
        if: env.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ env.NIGHTRIG_REPOSITORY }}
          ref: ${{ env.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: gate-plan-${{ needs.plan.outputs.run }}
          path: plan
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: gate-wheels-${{ needs.plan.outputs.run }}-*
          merge-multiple: true
          path: wheels
      - name: Run
        env:
          RUNTIME: ${{ matrix.container && 'local' || env.RUNTIME }}
          JOBS: ${{ matrix.jobs }}
        # With exec, a cancel reaches nightrig itself, which then removes its containers.
        run: |
          # A fork's builds must not get into the cache that later nights use.
          if [ "$FORK" = true ]; then export NIGHTRIG_CACHE="$RUNNER_TEMP/nightrig-cache"; fi
          read -ra options <<< "$OPTIONS"
          exec "${NIGHTRIG_REPOSITORY:+.nightrig/}scripts/nox" -s integration -- --plan plan --only="$JOBS" \
            --out results --matrix="$MATRIX" --runtime="$RUNTIME" --store wheels "${options[@]}"
      - name: Hand over the results, without cores or unmasked output
        if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: gate-part-${{ needs.plan.outputs.run }}-try${{ github.run_attempt }}-${{ matrix.name }}
          path: |
            results
            !results/**/*.zst
            !results/jobs/*/attempts
            !results/jobs/*/reruns/*/attempts

  # It always runs, because GitHub counts a required check that was skipped as passed.
  gate:
    name: gate
    needs: [plan, test]
    if: always()
    runs-on: ${{ vars.NIGHTRIG_PLANNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - name: Require a plan
        if: needs.plan.result != 'success'
        run: |
          echo "::error::Nothing was tested: the commit was not approved, or planning failed"
          exit 3
      - name: Get the matrix and settings, without the change
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - name: Get nightrig
        if: env.NIGHTRIG_REPOSITORY
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ env.NIGHTRIG_REPOSITORY }}
          ref: ${{ env.NIGHTRIG_REF }}
          path: .nightrig
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: gate-plan-${{ needs.plan.outputs.run }}
          path: plan
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: gate-part-${{ needs.plan.outputs.run }}-*
          path: parts
      - name: Merge, judge and write the summary
        run: |
          exec "${NIGHTRIG_REPOSITORY:+.nightrig/}scripts/nox" -s cli -- report parts --plan plan --out gate \
            --matrix="$MATRIX"
      - name: Keep the report
        if: always() && needs.plan.result == 'success'
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: gate-report-${{ needs.plan.outputs.run }}-try${{ github.run_attempt }}
          path: gate
