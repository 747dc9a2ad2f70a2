# One image for all three frontends. From the repository's root:
#   docker build -f deploy/Dockerfile -t mstar:0.1.0 .

# The devel image, since FlashInfer compiles its kernels with nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        python3-dev python3-venv ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/mstar
ENV PATH=/opt/mstar/bin:$PATH PIP_NO_CACHE_DIR=1
# The versions that the GPU tests have run with.
RUN pip install torch==2.11.0 transformers==5.17.0 flashinfer-python==0.6.18

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY mstar /src/mstar
# mstar itself pins Dynamo and Triton. The kokoro and heic parts bring libraries under the GPL.
ARG PARTS="cuda dynamo-frontend heic kokoro metrics mooncake otel triton"
RUN pip install /src \
    && mstar install $PARTS \
    && install --directory --owner ubuntu /home/ubuntu/.cache

USER 1000
WORKDIR /home/ubuntu
ENV HOME=/home/ubuntu
# Weights and compiled kernels.
VOLUME /home/ubuntu/.cache
EXPOSE 8000
CMD ["mstar", "serve", "smolvlm", "--frontend", "standalone", "--enable-metrics"]
