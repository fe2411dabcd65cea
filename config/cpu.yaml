# yaml-language-server: $schema=schema.json
# Two replicas of a small model on the CPU. Needs a CPU build of vLLM: set VLLM to its program.
models:
  - name: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas: 2
    gpus_per_replica: 0
    command: ["${VLLM:-vllm}", serve]
    args: >-
      --dtype float32 --enforce-eager --max-model-len 4096
      --kv-cache-memory-bytes 600000000 --block-size 32
    env:
      OMP_NUM_THREADS: 1
      VLLM_CPU_OMP_THREADS_BIND: nobind
