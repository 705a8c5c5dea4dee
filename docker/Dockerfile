# The official vLLM image, with the pipeline in an environment of its own. See docs/docker.md.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

WORKDIR /opt/eagle3pipe
COPY pyproject.toml constraints.txt README.md ./
COPY scripts/ scripts/
COPY conf/ conf/
COPY flows/ flows/
COPY src/ src/
# The base image's UV_OVERRIDE would give our torch another NCCL than the one it was built for.
RUN env -u UV_OVERRIDE UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 scripts/setup \
    && scripts/install-engine --use python3 \
    && ln -s "$PWD/.venv/bin/eagle3pipe" "$PWD/.venv/bin/prefect" /usr/local/bin/

ENV EAGLE3PIPE_HOME=/state DO_NOT_TRACK=1
WORKDIR /workspace
# The engine is a detached child of the pipeline, so the container must outlive each command.
ENTRYPOINT []
CMD ["sleep", "infinity"]
