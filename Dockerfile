FROM python:3.13-slim

# Node.js runs the MCP servers that connections start with npx. tini reaps what those leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nodejs npm tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY chainstay /src/chainstay
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[otel]"

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 chainstay \
    && install -d -o chainstay -g chainstay /state /data /app/flows
COPY flows /app/flows

USER 10001
WORKDIR /app
ENV CHAINSTAY_HOME=/state CHAINSTAY_DATA=/data CHAINSTAY_MONITOR=0.0.0.0:9464
EXPOSE 8240 9464
HEALTHCHECK --interval=10s --timeout=8s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9464/readyz')"]
ENTRYPOINT ["tini", "--"]
CMD ["chainstay", "worker"]
