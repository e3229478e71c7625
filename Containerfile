# UNTRIED: this has not been built, nor run on an AMD card. docs/install.md has the commands.
FROM docker.io/library/python:3.12-slim

# Triton builds a small module for the driver at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# PyTorch's ROCm build brings ROCm's libraries and Triton. The host needs only the amdgpu driver.
RUN pip install --no-cache-dir uv && uv pip install --system --no-cache torch==2.13.0 --torch-backend rocm7.2

ARG FAMILY=cdna3
COPY . /opt/engine
RUN pip install --no-cache-dir "/opt/engine[${FAMILY}]"

# Compiled kernels are found only if Triton and its cache stay at the paths that they have here.
ARG CARD=mi300x
ARG MODEL=Qwen/Qwen3-8B
ARG FLAGS=""
ENV TRITON_CACHE_DIR=/opt/kernels HF_HOME=/models MODEL=${MODEL} FLAGS=${FLAGS}
RUN --mount=type=secret,id=HF_TOKEN HF_TOKEN_PATH=/run/secrets/HF_TOKEN engine check "${MODEL}" --gpu "${CARD}" ${FLAGS}

EXPOSE 8000
ENTRYPOINT ["sh", "-c", "exec engine serve \"$MODEL\" --host 0.0.0.0 $FLAGS \"$@\"", "engine"]
