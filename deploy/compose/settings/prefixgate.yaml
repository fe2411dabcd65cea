# Saving this file changes the running gateway.
server:
  host: 0.0.0.0
  api_keys: ["${PREFIXGATE_API_KEY}"]
  admin_key: ${PREFIXGATE_ADMIN_KEY}
models:
  - name: ${MODEL}
    dns: vllm:8000
