# yaml-language-server: $schema=schema.json
# Two models on five GPUs, for clients on other machines. Set PREFIXGATE_API_KEY first.
server:
  host: 0.0.0.0
  api_keys:
    - key: ${PREFIXGATE_API_KEY}
      name: apps
models:
  - name: large
    source: Qwen/Qwen3-32B
    replicas: 2
    gpus_per_replica: 2
    args: --max-model-len 32768 --enable-auto-tool-choice --tool-call-parser hermes
  - name: small
    source: Qwen/Qwen3-0.6B
    replicas: 2
    gpus_per_replica: 0.5
routing:
  hashing: token
health:
  drain_timeout_s: 5m
token_log:
  max_total_mb: 8GB
