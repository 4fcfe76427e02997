# From the repository's root. docs/deploy.md has the rest.
#   docker build -f deploy/Dockerfile -t convserve .
#   docker run --rm --read-only -p 127.0.0.1:8000:8000 convserve

# Any Debian or Ubuntu image that has Python 3.11 or newer with its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS dependencies
# pip lives apart from the environment that it fills, and so stays behind with this stage.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends binutils \
    && python3 -m venv /opt/pip \
    && python3 -m venv --without-pip /opt/convserve
ENV PATH=/opt/pip/bin:$PATH PIP_PYTHON=/opt/convserve PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY pyproject.toml constraints.txt deploy/slim ./
# cpu or cuda
ARG DEVICE=cpu
# The package's extras, comma-separated. "train" makes a training image.
ARG EXTRAS=grpc,otel
# yes adds the openvino extra, a second CPU engine that is taken for the models that it runs faster.
ARG OPENVINO=no
# The project is installed without its code here, so that a change of code leaves this layer as it is.
# onnxruntime and onnxruntime-gpu own the same import name, so one has to make way.
RUN case "$DEVICE" in cpu | cuda) ;; *) echo "DEVICE is '$DEVICE'; choose cpu or cuda" >&2; exit 1 ;; esac \
    && case "$OPENVINO" in yes) EXTRAS="${EXTRAS:+$EXTRAS,}openvino" ;; no) ;; \
        *) echo "OPENVINO is '$OPENVINO'; choose yes or no" >&2; exit 1 ;; esac \
    && touch README.md \
    && pip install --no-compile ".[$EXTRAS]" \
    && pip uninstall --yes convserve \
    && if [ "$DEVICE" = cuda ]; then \
        pip uninstall --yes onnxruntime \
        && pip install --no-compile "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' constraints.txt)"; \
    fi \
    && sh slim /opt/convserve/lib/*/site-packages

FROM dependencies AS project
COPY README.md LICENSE ./
COPY core core
COPY export export
COPY service service
COPY training training
COPY loadtests/convserve_loadtests loadtests/convserve_loadtests
# Bytecode for everything would take 115 MB, and a read-only container cannot save its own. So this keeps the
# bytecode of what a server imports as it starts.
RUN pip install --no-compile --no-deps --no-warn-script-location --root /project . \
    && cp -a /project/opt/convserve /opt \
    && /opt/convserve/bin/python -E -X pycache_prefix=/project/opt/convserve/bytecode -c \
        'import convserve.cli, convserve_service.command, uvloop; from convserve_service.server import startup, supervisor'
COPY deploy/healthcheck.py /project/opt/convserve/
# A model file, or a folder of them, within the checkout.
ARG MODEL=core/convserve/bundled/cifar10.onnx
COPY ["${MODEL}", "/project/models/"]
# A file keeps its mode when it is copied, and the server's user is not its owner.
RUN chmod -R u=rwX,go=rX /project

FROM ${BASE}
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home --shell /usr/sbin/nologin convserve
COPY --from=dependencies /opt/convserve /opt/convserve
COPY --from=project /project /
# A CUDA image that finds no GPU must stop, not serve slowly from the CPU.
ARG DEVICE=cpu
# GKE mounts NVIDIA's driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/convserve/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONPYCACHEPREFIX=/opt/convserve/bytecode \
    CONVSERVE_DEVICE=$DEVICE \
    CONVSERVE_HOST=0.0.0.0 \
    CONVSERVE_PORT=8000 \
    CONVSERVE_MODELS=/models
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python3", "-S", "/opt/convserve/healthcheck.py"]
# The exec form: with no shell in between, SIGTERM reaches the server.
ENTRYPOINT ["convserve"]
CMD ["serve"]
