# Dynamo's frontend and the mstar worker in one image. From the repository's root:
#   docker build -f deploy/dynamo/Dockerfile -t mstar-dynamo .

# The devel image, since FlashInfer compiles its kernels with nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        python3-dev python3-venv ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/mstar
ENV PATH=/opt/mstar/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY mstar /src/mstar
# ai-dynamo asks for aisimulate, which the frontend does not use and which builds only with access
# to NVIDIA's own index.
RUN pip install '/src[cuda,metrics,mooncake,dynamo-frontend]' \
    && pip install --no-deps ai-dynamo==1.6.1 \
    && install --directory --owner ubuntu /home/ubuntu/.cache

USER 1000
WORKDIR /home/ubuntu
ENV HOME=/home/ubuntu
# Weights and compiled kernels.
VOLUME /home/ubuntu/.cache
CMD ["python3", "-m", "mstar.integrations.dynamo", "--help"]
