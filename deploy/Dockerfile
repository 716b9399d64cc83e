# The daemon, the command and the Python client. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t weightsync .

FROM python:3.13-slim AS build
WORKDIR /source
COPY package.json package-lock.json tsconfig.json ./
COPY src src
COPY scripts scripts
COPY clients/python clients/python
RUN pip wheel --no-deps --wheel-dir /wheels ./clients/python

FROM python:3.13-slim
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN install -d -o 1000 -g 1000 /var/lib/weightsync
USER 1000:1000
# One level down, so that the daemon makes its own private folder in whatever volume is mounted.
ENV WEIGHTSYNC_DIR=/var/lib/weightsync/node
EXPOSE 7447
ENTRYPOINT ["weightsync"]
CMD ["run"]
