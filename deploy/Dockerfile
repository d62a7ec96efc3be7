# One image for the Ray head, the Ray workers and the API. Build it from the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  -t hetero:cpu  .
#   docker build -f deploy/Dockerfile --target cuda -t hetero:cuda .
#
# Ray wants the same Python on every node, down to the patch level, so both targets share a base.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/hetero/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# KubeRay's probes of Ray's pods use wget. torch compiles C for some CUDA products, even when eager.
RUN apt-get update && apt-get install -y --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --create-home hetero && install -d -o hetero -g hetero /var/lib/hetero
# KubeRay starts Ray from a login shell, and that resets PATH.
RUN echo 'PATH=/opt/hetero/bin:$PATH' > /etc/profile.d/hetero.sh
# A Ray head asks cloud metadata addresses where it runs, unless it finds this file.
RUN echo '{}' > /home/hetero/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
RUN python -m venv /opt/hetero
COPY constraints.txt /opt/source/
WORKDIR /home/hetero
EXPOSE 8000
ENTRYPOINT ["hetero"]
CMD ["serve", "--host", "0.0.0.0", "--state-dir", "/var/lib/hetero"]

# torch's CUDA build and hetero[cuda] bring their libraries as wheels. The host gives the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN pip install -c /opt/source/constraints.txt torch
COPY pyproject.toml README.md /opt/source/
COPY hetero /opt/source/hetero
RUN pip install -c /opt/source/constraints.txt "/opt/source[cuda,hf,metrics]"
COPY examples /home/hetero/examples
USER 1000:1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c /opt/source/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
COPY pyproject.toml README.md /opt/source/
COPY hetero /opt/source/hetero
RUN pip install -c /opt/source/constraints.txt "/opt/source[hf,metrics]"
COPY examples /home/hetero/examples
USER 1000:1000
