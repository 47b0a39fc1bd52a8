# From the repository's root: docker build -f deploy/Dockerfile -t stoker .
FROM python:3.12-slim-bookworm

# Triton builds its launcher with a C compiler. PyTorch's wheels bring CUDA.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The version that the GPU figures were measured with. Its own layer, since it is most of the image.
ARG TORCH=torch==2.11.0
RUN pip install --no-cache-dir "$TORCH"

ARG EXTRAS=tritonserver,otel,cloud
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[$EXTRAS]"

RUN useradd --uid 10001 --home-dir /cache --create-home stoker
USER 10001
ENV HOME=/cache XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton \
    STOKER_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
WORKDIR /cache
EXPOSE 8000 8001 8002
ENTRYPOINT ["stoker"]
CMD ["--help"]
