# Turns an issue labelled `swarm-ray`, or a goal entered by hand, into a pull request.
# Copy it to .github/workflows/. The setup steps are in docs/delivery.md.
name: swarm-ray

on:
  issues:
    types: [labeled]
  workflow_dispatch:
    inputs:
      goal:
        description: A goal, or an issue's URL
        required: true

permissions:
  contents: write
  issues: read
  pull-requests: write

jobs:
  run:
    if: github.event_name == 'workflow_dispatch' || github.event.label.name == 'swarm-ray'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    concurrency: swarm-ray-${{ github.event.issue.number || github.run_id }}
    steps:
      - uses: actions/checkout@v7

      - name: Install swarm-ray and its sandbox
        env:
          SOURCE: ${{ vars.SWARM_RAY_SOURCE }}
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          pipx run uv tool install --python 3.14 "${SOURCE:?Set the repository variable SWARM_RAY_SOURCE.}"

      - name: Run
        timeout-minutes: 110
        env:
          # The goal goes through a variable, so that the shell never parses its text.
          GOAL: ${{ inputs.goal || github.event.issue.html_url }}
          GH_TOKEN: ${{ github.token }}
          DEEPSEEK_API_KEY: ${{ secrets.DEEPSEEK_API_KEY }}
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          swarm-ray run --goal "$GOAL" --deliver pr --yes --allow setup_commands \
            --model deepseek:deepseek-flash --budget-usd 5

      - name: Write the report to the job's summary
        if: always()
        run: swarm-ray report >> "$GITHUB_STEP_SUMMARY"

      - name: Save the work of a run that was not delivered
        if: failure()
        run: swarm-ray diff > "$RUNNER_TEMP/work.patch"

      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: work.patch
          path: ${{ runner.temp }}/work.patch
          if-no-files-found: ignore
