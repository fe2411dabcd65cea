# yaml-language-server: $schema=schema.json
# Four simulated replicas: no GPU and no download.
models:
  - name: demo
    engine: sim
    replicas: 4
