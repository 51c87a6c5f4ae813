# make images
#
# Two targets: `full` for every role, on a GPU or a CPU, and `master`, which has no torch.
# PyTorch's wheel brings its own CUDA libraries, so a GPU needs only the host's driver.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS master-packages
RUN python3 -m venv /opt/venv
COPY deploy/docker/master.txt /pins/
RUN /opt/venv/bin/pip install --no-cache-dir --requirement /pins/master.txt

FROM master-packages AS full-packages
COPY deploy/docker/full.txt /pins/
RUN /opt/venv/bin/pip install --no-cache-dir --requirement /pins/full.txt

FROM master-packages AS package
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --prefix=/package /source

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --create-home zo-fed \
    && install --directory --owner=zo-fed --group=zo-fed /runs /logs /cache /keys /state
COPY deploy/docker/healthy /usr/local/bin/
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/cache ZO_FED_OUTPUT_DIR=/runs/run
USER 10001:10001
WORKDIR /runs
HEALTHCHECK --interval=20s --timeout=15s --start-period=60s CMD ["healthy"]
# It handles SIGTERM itself, and takes its command from ZO_FED_ROLE unless it is given one.
ENTRYPOINT ["zo-fed"]
CMD []

FROM runtime AS master
COPY --from=master-packages /opt/venv /opt/venv
COPY --from=package /package /opt/venv
ENV ZO_FED_ROLE=master
ARG COMMIT=unknown
LABEL org.opencontainers.image.revision=$COMMIT

FROM runtime AS full
# Triton compiles a launcher for each GPU kernel, also for those that PyTorch itself sends to it.
USER 0:0
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm --recursive --force /var/lib/apt/lists/*
USER 10001:10001
COPY --from=full-packages /opt/venv /opt/venv
COPY --from=package /package /opt/venv
ENV ZO_FED_ROLE=simulate NVIDIA_DRIVER_CAPABILITIES=compute,utility XDG_STATE_HOME=/state
# Privacy records. Mount a named volume here, or a new container starts a new budget.
VOLUME /state
ARG COMMIT=unknown
LABEL org.opencontainers.image.revision=$COMMIT
