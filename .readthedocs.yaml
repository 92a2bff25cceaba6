version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"
  jobs:
    install:
      - pip install --editable ".[docs]" "torch==2.13.0"
    build:
      html:
        # conf.py is at the root and the pages are in docs/, which the default command cannot do.
        - sphinx-build -W -c . docs "$READTHEDOCS_OUTPUT/html"

sphinx:
  configuration: conf.py
