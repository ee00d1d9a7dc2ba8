# docker build -f deploy/Dockerfile -t tagserve .                    (for GPUs: --build-arg EXTRAS=gpu,s3)
# docker run -v "$PWD/models:/models:ro" -p 127.0.0.1:8501:8501 --shm-size 2g -e TAGSERVE_API_KEY tagserve
FROM python:3.11-slim-trixie

# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=s3
COPY pyproject.toml constraints.txt deploy/constraints-cuda.txt README.md LICENSE /src/
COPY deployments /src/deployments
COPY serve_app /src/serve_app
COPY tagserve /src/tagserve
RUN pip install --no-cache-dir --constraint /src/constraints.txt --constraint /src/constraints-cuda.txt \
    "/src[$EXTRAS]" && rm -rf /src
RUN case "$EXTRAS" in *gpu*) \
    pip install --no-cache-dir --no-deps --target /usr/local/onnxruntime-gpu onnxruntime-gpu==1.26.0;; esac

# With this file in HOME, a Ray that KubeRay starts does not ask the network which cloud it is on.
RUN useradd --create-home --uid 1000 tagserve && echo '{}' > /home/tagserve/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/tagserve
# A new volume takes the owner of the folder that it is mounted on.
RUN mkdir -p .cache/tagserve
ENV HOME=/home/tagserve RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver here, and doesn't tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
# Not a CMD, which would win over MODEL_NAME and MODEL_BASE_PATH, and be lost when a flag is given.
ENV TAGSERVE_MODELS=/models

EXPOSE 8500 8501
# Beyond loopback, the server starts only with a key or with --anonymous.
ENTRYPOINT ["tagserve", "run", "--host", "0.0.0.0"]
