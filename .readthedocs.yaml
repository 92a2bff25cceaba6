version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"
  jobs:
    install:
      # PyPI's torch would bring 5 GB, most of it for CUDA.
      - pip install "torch==2.13.0" --index-url https://download.pytorch.org/whl/cpu
      - pip install --editable ".[docs]"
    build:
      html:
        # conf.py is at the root and the pages are in docs/, which the default command cannot do.
        - sphinx-build -W -c . docs "$READTHEDOCS_OUTPUT/html"

sphinx:
  configuration: conf.py
