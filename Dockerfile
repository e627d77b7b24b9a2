# PyTorch's Linux wheels bring the CUDA libraries, so the host needs only the driver: docker run --gpus all.
FROM python:3.11-slim-bookworm

# gcc builds the CPU kernel now, and Triton needs it when it first runs a CUDA kernel.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir "/src[onnx]" && rm -rf /src

RUN useradd --create-home --uid 1000 zoo
USER zoo
WORKDIR /home/zoo

ENTRYPOINT ["gcu-zoo"]
CMD ["--help"]
