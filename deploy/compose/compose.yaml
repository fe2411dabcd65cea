# Set PREFIXGATE_API_KEY and GRAFANA_PASSWORD, then:
#   docker compose --profile gpu up --build      vLLM on GPUs 0 and 1
#   docker compose --profile sim up --build      two simulated engines, with no GPU
# HOST_CACHE_GIB=128 gives each engine a cache tier of that size in host memory.
# PREFIXGATE_ADMIN_KEY is the admin port's key, which Prometheus sends. Default: GRAFANA_PASSWORD.
name: prefixgate

x-gateway-image: &gateway-image
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: gateway}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# The gateway finds every container with the alias `vllm`. KV events carry prompts, so engines
# publish no port and share their network with the gateway alone.
x-engine: &engine
  command: >-
    '${MODEL:-Qwen/Qwen3-0.6B}' --host=0.0.0.0 --port=8000
    --enable-prompt-tokens-details --enable-per-request-metrics --enable-scale-out
    --enable-prompt-token-ids
    '--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}'
    ${HOST_CACHE_GIB:+--kv-offloading-size=${HOST_CACHE_GIB}}
  environment:
    HF_TOKEN:
    VLLM_HTTP_TIMEOUT_KEEP_ALIVE: "120"
  networks:
    engines: {aliases: [vllm]}
  restart: unless-stopped

x-vllm: &vllm
  <<: *engine
  profiles: [gpu]
  image: vllm/vllm-openai:v0.36.0
  shm_size: 1024gb  # Only a ceiling, for the tier: it takes no memory by itself.
  volumes: ["models:/root/.cache"]

services:
  gateway:
    <<: *gateway-image
    environment:
      HF_TOKEN:
      MODEL: ${MODEL:-Qwen/Qwen3-0.6B}
      PREFIXGATE_API_KEY: ${PREFIXGATE_API_KEY:?set it to the key that clients must send}
      PREFIXGATE_ADMIN_KEY: &admin-key ${PREFIXGATE_ADMIN_KEY:-${GRAFANA_PASSWORD}}
    ports: ["${LISTEN:-127.0.0.1}:8000:8000"]
    networks: [default, engines]
    volumes:
      - ./settings:/etc/prefixgate:ro
      - gateway:/var/lib/prefixgate  # It holds the state, the usage and the token log.
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
    stop_grace_period: 135s  # Above health.drain_timeout_s.
    restart: unless-stopped

  # A service for each GPU, because the copies of a scaled service would all get the same one.
  vllm-0:
    <<: *vllm
    deploy:
      resources:
        reservations:
          memory: ${HOST_CACHE_GIB:-0}gb
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  vllm-1:
    <<: *vllm
    deploy:
      resources:
        reservations:
          memory: ${HOST_CACHE_GIB:-0}gb
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  sim:
    <<: [*gateway-image, *engine]
    profiles: [sim]
    entrypoint: [python3, -m, prefixgate.replicas.sim, serve]
    scale: 2

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/rules:ro
      - prometheus:/prometheus
    configs: [{source: admin-key, target: /etc/prometheus/admin_key}]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to the password for Grafana's admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-source.yaml:/etc/grafana/provisioning/datasources/prefixgate.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/prefixgate.yaml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

configs:
  admin-key: {content: *admin-key}

networks:
  engines:

volumes:
  gateway:
  grafana:
  models:
  prometheus:
