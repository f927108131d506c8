# Fails a pull request whose model is worse at rejecting images than baseline.csv says.
# Copy it to .github/workflows/, and set the repository variable OODLAKE_SOURCE to where oodlake's
# code is: a git URL (git+https://HOST/OWNER/oodlake@COMMIT) or a path in your repository
# (./vendor/oodlake). The job needs study.toml, and the images and weights that it names.
name: ood-gate

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install oodlake
        env:
          OODLAKE_SOURCE: ${{ vars.OODLAKE_SOURCE }}
        run: pip install "${OODLAKE_SOURCE:?set this repository variable}" torch torchvision timm

      # The store is keyed by content, so an old one is safe: only what changed is extracted.
      - uses: actions/cache@v4
        with:
          path: store
          key: oodlake-store-${{ github.sha }}
          restore-keys: oodlake-store-

      - name: Run the study
        run: oodlake run study.toml --store store --results results

      - name: Check against the baseline
        shell: bash # which sets pipefail, so that a failed check is not hidden by tee
        run: |
          oodlake check results --baseline baseline.csv --format markdown --junit junit.xml |
            tee -a "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ood-results
          path: |
            results
            junit.xml
