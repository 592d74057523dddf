- id: fplint
  name: fplint
  description: Find precision bugs in PyTorch code.
  entry: fplint check --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true # fplint starts its own workers
  minimum_pre_commit_version: "2.9.2"
