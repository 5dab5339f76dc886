# Build from the repository's root: docker build --file deploy/Dockerfile --target cuda|cpu|router .

# Another base needs apt-get, and Python 3.11 or newer as `python`, with pip, venv and its C headers.
ARG BASE_IMAGE=

FROM ${BASE_IMAGE:-python:3.11-slim-bookworm} AS base
RUN useradd --uid 10001 --create-home stagewise
# A new volume takes its owner from the folder on which it is mounted, so that folder must belong to our user.
RUN install --directory --owner 10001 /cache
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/venv
ENTRYPOINT ["stagewise"]

FROM base AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists

FROM compiler AS wheel
WORKDIR /src
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .

# Each image installs torch, then the other dependencies, then our code. A step is repeated only if its own list has
# changed, so an upgrade downloads no torch unless torch's version is new.
FROM base AS lists
WORKDIR /lists
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN grep -E '^(torch|triton)==' constraints.txt > torch.txt \
    && python requirements.py torch fla-core > router.txt \
    && python requirements.py fla-core > cpu.txt \
    && python requirements.py > cuda.txt

# The gateway runs from this image too.
FROM base AS router
COPY --from=lists /lists/constraints.txt /lists/router.txt /lists/
RUN pip install -c /lists/constraints.txt -r /lists/router.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl
USER 10001
HEALTHCHECK --interval=30s --timeout=20s --start-period=30m CMD ["stagewise", "health", "router"]
CMD ["router"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=lists /lists/torch.txt /lists/
RUN pip install -c /lists/torch.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY --from=lists /lists/constraints.txt /lists/cpu.txt /lists/
RUN pip install -c /lists/constraints.txt -r /lists/cpu.txt
COPY --from=wheel /wheels /wheels
# pip succeeds even if the C kernels were not built, so the import makes sure that they were.
RUN pip install --no-deps /wheels/*.whl && python -c "import stagewise_kernels.cpu._native"
ENV STAGEWISE_DEVICE=cpu STAGEWISE_LISTEN=0.0.0.0:50051 STAGEWISE_ADDRESS_FILE=/home/stagewise/addresses
USER 10001
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["stagewise", "health", "stages"]
CMD ["node"]

# Triton compiles its launchers at run time, so this image keeps the compiler.
FROM compiler AS cuda
# The default build is for CUDA 13, which needs driver 580. With TORCH_BUILD=cu126, driver 525 will do.
ARG TORCH_BUILD=
ARG TORCH_INDEX=${TORCH_BUILD:+https://download.pytorch.org/whl/$TORCH_BUILD}
COPY --from=lists /lists/torch.txt /lists/
# The second command adds CUDA's libraries, which torch depends on. The container toolkit brings the driver's.
RUN pip install -c /lists/torch.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install -c /lists/torch.txt torch
COPY --from=lists /lists/constraints.txt /lists/cuda.txt /lists/
RUN pip install -c /lists/constraints.txt -r /lists/cuda.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Compiled kernels and the results of the kernel check outlive the container, so that a restart is quick.
ENV TRITON_CACHE_DIR=/cache/triton XDG_CACHE_HOME=/cache
# The device is cuda rather than auto, so that a missing driver is an error and not a fall back to the CPU.
ENV STAGEWISE_DEVICE=cuda STAGEWISE_LISTEN=0.0.0.0:50051 STAGEWISE_ADDRESS_FILE=/home/stagewise/addresses
USER 10001
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["stagewise", "health", "stages"]
CMD ["node"]
