# From the repository's root: docker build --file deploy/Dockerfile --tag weir .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Without a compiler Weir still installs, and uses more CPU.
RUN ! command -v apt-get || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
COPY . /src
RUN python -m venv /opt/weir
RUN /opt/weir/bin/pip install --no-cache-dir --disable-pip-version-check /src

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin weir
COPY --from=build /opt/weir /opt/weir
# Only /tmp need be writable. A tokenizer named by its Hugging Face id is cached there.
ENV PATH=/opt/weir/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
WORKDIR /tmp
# A number, which Kubernetes needs in order to check runAsNonRoot.
USER 10001:10001
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/ready'); assert c.getresponse().status == 200"]
# No shell in between, so that Weir gets SIGTERM and finishes its streams.
ENTRYPOINT ["weir"]
CMD ["serve", "--config", "/etc/weir/weir.yaml", "--listen", "0.0.0.0:8080", "--admin-listen", "0.0.0.0:8081"]
