# From the root of the checkout:
#   docker build -f deploy/Dockerfile -t prefixgate:0.2.0 .
#   docker build -f deploy/Dockerfile -t prefixgate-vllm:0.2.0 --target all-in-one .
ARG PYTHON_IMAGE=python:3.11-slim
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM scratch AS source
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY src /src/src
COPY config /src/config
COPY gateway /src/gateway
COPY loadtest /src/loadtest
COPY replicas /src/replicas
COPY routing /src/routing

# The gateway launches vLLM. It has an environment of its own, so vLLM's packages stay as they are.
FROM ${VLLM_IMAGE} AS all-in-one
COPY --from=source /src /src
RUN python3 -m venv /opt/prefixgate \
    && /opt/prefixgate/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && install -d -m 0770 /var/lib/prefixgate
# Last on the path, so that `python3` is still vLLM's.
ENV PATH=$PATH:/opt/prefixgate/bin HOME=/home/vllm
# The image's own `vllm` user.
USER 2000:0
WORKDIR /var/lib/prefixgate
EXPOSE 8000
ENTRYPOINT ["prefixgate"]
CMD ["serve", "/etc/prefixgate/prefixgate.yaml"]

# The gateway alone, for replicas that someone else runs.
FROM ${PYTHON_IMAGE} AS gateway
COPY --from=source /src /src
RUN python3 -m venv /opt/prefixgate \
    && /opt/prefixgate/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
        "/src[kubernetes]" \
    && install -d -m 0770 /var/lib/prefixgate
ENV PATH=/opt/prefixgate/bin:$PATH HOME=/var/lib/prefixgate
# Any user in group 0 can write the working folder, as platforms that pick the user require.
USER 10001:0
WORKDIR /var/lib/prefixgate
EXPOSE 8000
ENTRYPOINT ["prefixgate"]
CMD ["serve", "/etc/prefixgate/prefixgate.yaml"]
