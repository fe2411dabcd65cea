# yaml-language-server: $schema=schema.json
# Replicas that something else runs. Start each with --enable-prompt-tokens-details.
models:
  - name: Qwen/Qwen3-0.6B
    urls:
      - http://127.0.0.1:8101
      - http://127.0.0.1:8102
    # api_key: ${VLLM_API_KEY}
