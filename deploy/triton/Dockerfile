# From the root of a checkout: docker build -f deploy/triton/Dockerfile -t mstar-triton .
ARG TRITON_RELEASE=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

COPY pyproject.toml README.md LICENSE /tmp/mstar/
COPY configs /tmp/mstar/configs
COPY mstar /tmp/mstar/mstar
ARG EXTRAS=cuda,metrics
# The image's Python backend is built for numpy 1. A package that Debian installed cannot be
# upgraded in place, so pip is told to put its own in front.
RUN python3 -m pip install --no-cache-dir --ignore-installed "numpy<2" "/tmp/mstar[${EXTRAS}]" \
    && rm -rf /tmp/mstar \
    && install -d -o triton-server /cache

COPY model_repository /models
# Weights and compiled kernels go under /cache, which is worth a volume.
ENV HOME=/cache HF_HOME=/cache/huggingface MSTAR_PYTHON=/usr/bin/python3
USER triton-server

EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config", "--exit-timeout-secs=30"]
