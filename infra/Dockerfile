# One image for the head, the workers and the driver. Build it from the repository's root:
#   docker build --file infra/Dockerfile --tag my-registry/rayrcnn:0.1.0 .
# CUDA comes with torch's wheels, so the host needs only NVIDIA's driver, 580 or newer.
FROM python:3.11-slim

# KubeRay's health probes use wget. `ray up` uses ssh, rsync and boto3.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

# Ray starts here, and so do its jobs: `ray job submit jobs/detect_bucket.py` needs no upload.
WORKDIR /app

# The dependencies first, so that a change of code rebuilds megabytes and not gigabytes.
COPY pyproject.toml constraints.txt ./
RUN touch README.md && pip install --no-cache-dir --constraint constraints.txt . boto3

# Folder by folder, so that nothing else in a checkout can end up in the image.
COPY kernels kernels
COPY model model
COPY pipeline pipeline
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps --editable .

# The library path is where GKE mounts the driver.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0
USER 1000

# A one-node cluster. Its token is made now, not at build time, and stays in the container.
CMD ray get-auth-token --generate > /dev/null && exec ray start --head --block
