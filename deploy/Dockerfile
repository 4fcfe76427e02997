# From the repository's root:
#   docker build -f deploy/Dockerfile -t convserve .
#   docker run --rm -p 127.0.0.1:8000:8000 convserve

# Any Linux image with glibc, Python 3.11 or newer and its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/convserve
COPY . /source
RUN /opt/convserve/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM ${BASE}
COPY --from=build /opt/convserve /opt/convserve
ENV PATH=/opt/convserve/bin:$PATH CONVSERVE_HOST=0.0.0.0 CONVSERVE_PORT=8000
USER 10001:10001
EXPOSE 8000
# The exec form, so that SIGTERM reaches the server.
ENTRYPOINT ["convserve"]
CMD ["serve"]
