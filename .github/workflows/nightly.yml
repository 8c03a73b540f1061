# docs/nightly.md explains how to set this up.
name: Nightly GPU run

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      first_run:
        description: There is no baseline yet for this GPU
        type: boolean
        default: false
      promote:
        description: Make this run the baseline
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: nightly

env:
  SHARDS: 2 # keep the `shard` matrix below in step
  RUN_ID: nightly-${{ github.run_number }}
  HISTORY_BRANCH: conformance-history

jobs:
  bundle:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --editable .
      - name: Compute Paddle's references
        run: |
          for shard in $(seq "$SHARDS"); do
            # Status 1 is a reference that Paddle could not give. The shard will report it.
            conformance bundle --tier nightly --shard "$shard/$SHARDS" -o "bundles/$shard.zip" || [ $? = 1 ]
          done
      - uses: actions/upload-artifact@v7
        with:
          name: bundles
          path: bundles
          overwrite: true
          retention-days: 1

  run:
    needs: bundle
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 1200 # with no timing cache yet, full TensorRT builds one engine at a time on each GPU
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
      PLANS: ${{ vars.PLANS }} # several GiB, so they stay on the runner
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          CONFORMANCE_CUDA: ${{ vars.CUDA || '13' }}
          TENSORRT: ${{ vars.TENSORRT }}
        run: |
          python -m venv .venv
          if [ -n "$TENSORRT" ]; then
            .venv/bin/pip install --editable . "$TENSORRT"
          else
            .venv/bin/pip install --editable '.[tensorrt]'
          fi
      - uses: actions/download-artifact@v8
        with:
          name: bundles
          path: bundles
      - id: history # with a baseline, a regression is measured again
        if: ${{ !inputs.first_run }}
        uses: actions/checkout@v6
        continue-on-error: true # `publish` reports a missing baseline
        with:
          ref: ${{ env.HISTORY_BRANCH }}
          path: history
      - name: Run the shard # status 1 is left to `publish`, which knows which failures are new
        env:
          BASELINE: ${{ steps.history.outcome == 'success' && '--baseline=history' || '' }}
        run: |
          plans=${PLANS:-$HOME/conformance-plans}
          .venv/bin/conformance run --bundle "bundles/$SHARD.zip" --run-id "$RUN_ID" --require-gpu -n auto -q \
            --results "results/$SHARD.jsonl" --old-plans "$plans" --keep-plans "$plans" --timing-cache "$plans/timings" \
            --retries 2 ${BASELINE:+"$BASELINE"} || [ $? = 1 ]
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ matrix.shard }}
          path: results/*.jsonl
          overwrite: true
          retention-days: 1 # the history keeps them
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: reproductions-${{ matrix.shard }}
          path: results/*-files
          if-no-files-found: ignore
          overwrite: true
          retention-days: 7

  publish:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --editable .
      - uses: actions/download-artifact@v8
        continue-on-error: true # `publish` reports what is missing
        with:
          pattern: results-*
          path: results
          merge-multiple: true
      - name: Check out the history
        run: |
          if [ -n "$(git ls-remote --heads origin "$HISTORY_BRANCH")" ]; then
            git fetch --depth 1 origin "$HISTORY_BRANCH:$HISTORY_BRANCH"
            git worktree add history "$HISTORY_BRANCH"
          else
            git worktree add --orphan -b "$HISTORY_BRANCH" history
          fi
      - name: Merge, compare and report
        env:
          FIRST_RUN: ${{ inputs.first_run && '--first-run' || '' }}
          PROMOTE: ${{ inputs.promote && '--promote' || '' }}
          REPLACE: ${{ github.run_attempt != '1' && '--replace' || '' }}
        run: >
          conformance publish results --history history -o published --only-new
          ${FIRST_RUN:+"$FIRST_RUN"} ${PROMOTE:+"$PROMOTE"} ${REPLACE:+"$REPLACE"}
      - if: ${{ !cancelled() }}
        run: cat published/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: published
          overwrite: true
          retention-days: 14
      - name: Keep the run in the history
        if: ${{ !cancelled() && (github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch) }}
        working-directory: history
        run: |
          git add --all
          git diff --cached --quiet && exit 0
          git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
            commit --message "Add $RUN_ID"
          git push origin "$HISTORY_BRANCH"
