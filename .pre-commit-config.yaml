# The same pinned tools as CI, from the environment that `make env` builds.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
