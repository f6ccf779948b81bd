# Two images: `serving`, which has no torch, and `worker`, which trains.

FROM python:3.14-slim AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
ENV PYTHONUNBUFFERED=1 RANGELINE_HOME=/var/lib/rangeline
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --create-home --uid 1000 rangeline \
 && install -d -o rangeline -g rangeline /var/lib/rangeline \
    /secrets/services /secrets/redis /secrets/grafana /secrets/postgres

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS worker
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=type=cache,target=/root/.cache \
    pip install "$(echo /wheel/*.whl)[train]"
USER rangeline
CMD ["rangeline", "worker"]

FROM base AS serving
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=type=cache,target=/root/.cache \
    pip install /wheel/*.whl
USER rangeline
CMD ["rangeline", "--help"]
