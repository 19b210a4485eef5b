# Temporal on PostgreSQL, its web UI, and a worker with the console. See docs/deploy.md.
name: chainstay

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-temporal}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database answers on its socket and then stops.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]
      interval: 2s
      retries: 60

  # Creates Temporal's two databases, or brings them up to this version. It changes nothing when they are.
  schema:
    image: &tools temporalio/admin-tools:${TEMPORAL_VERSION:-1.31.2}
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD:-temporal}
    entrypoint: [/bin/sh, -euc]
    command:
      - |
        sql() { temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db "$$@"; }
        prepare() {
          sql "$$1" create
          sql "$$1" setup-schema -v 0.0
          sql "$$1" update-schema -d "/etc/temporal/schema/postgresql/v12/$$2/versioned"
        }
        prepare temporal temporal
        prepare temporal_visibility visibility

  temporal:
    image: temporalio/server:${TEMPORAL_VERSION:-1.31.2}
    restart: unless-stopped
    depends_on:
      schema: {condition: service_completed_successfully}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD:-temporal}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/tuning.yaml
    configs:
      - {source: tuning, target: /etc/temporal/tuning.yaml}
    ports:
      - 127.0.0.1:7233:7233
    healthcheck:
      # The server's image has no `temporal` command.
      test: [CMD, nc, -z, localhost, "7233"]
      interval: 5s
      retries: 60

  # The port opens before the server can answer, and a new namespace takes some seconds to be usable.
  namespace:
    image: *tools
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    entrypoint: [/bin/sh, -uc]
    command:
      - |
        for attempt in $$(seq 60); do
          temporal workflow list --limit 1 && exit 0
          temporal operator namespace create --namespace default --retention 720h || sleep 2
        done
        exit 1

  ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:8233:8080
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/"]
      interval: 10s

  worker:
    build: .
    # The console stays locked until .env has a CHAINSTAY_WEB_TOKEN.
    command: [chainstay, worker, --web, "0.0.0.0:8240"]
    restart: unless-stopped
    depends_on:
      namespace: {condition: service_completed_successfully}
    env_file:
      - {path: .env, required: false}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      CHAINSTAY_CONNECTIONS: /app/config/connections.yaml
    volumes:
      - ./flows:/app/flows:ro
      - ./config:/app/config:ro
      - state:/state
      - data:/data
    ports:
      - 127.0.0.1:8240:8240
      - 127.0.0.1:9464:9464
    # Keep this above the longest `timeout` of a call: a worker that is killed leaves its writes in flight in doubt.
    stop_grace_period: 10m
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      timeout: 8s
      start_period: 30s

configs:
  tuning:
    # By default each step waits 100 ms for its queue to be read, and a run cannot be retried within a second.
    content: |
      history.transferProcessorMaxPollRPS: [{value: 2000}]
      history.workflowIdReuseMinimalInterval: [{value: 0s}]
      system.enableActivityEagerExecution: [{value: true}]

volumes:
  postgres:
  state:
  data:
