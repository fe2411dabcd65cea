# yaml-language-server: $schema=schema.json
# One vLLM replica on each GPU.
models:
  - name: Qwen/Qwen3-0.6B
