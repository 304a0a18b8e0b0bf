name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`, and the first serves .ci/versions.
          python-version: |
            3.13
            3.11
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends texlive-latex-recommended
      - run: .ci/run
        env:
          C2PROMPT_TEST_EVERY_METHOD: 1
