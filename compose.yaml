# Rangeline in containers: `docker compose up --detach --wait`. See docs/deployment.md.
name: rangeline

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local} # which rotates

x-healthcheck: &healthcheck
  interval: 15s
  timeout: 10s
  retries: 3
  start_period: 2m

x-environment: &environment
  RANGELINE_HOME: /var/lib/rangeline
  RANGELINE_HOST: 0.0.0.0
  RANGELINE_PORT: 50051
  RANGELINE_REDIS_URL_FILE: /secrets/services/redis-url
  RANGELINE_TOKEN_FILE: /secrets/services/token
  RANGELINE_SENDER_TOKEN_FILE: /secrets/services/sender-token

x-service: &service
  <<: *container
  build: {context: ., dockerfile: deploy/Dockerfile, target: serving}
  user: rangeline
  init: true
  env_file: [{path: .env, required: false}]
  environment: *environment
  volumes:
    - home:/var/lib/rangeline
    - service-secrets:/secrets/services:ro
  depends_on:
    redis: {condition: service_healthy}
  stop_grace_period: 30s

x-with-data: &with-data
  environment:
    <<: *environment
    RANGELINE_DATA_ROOTS: /data
    RANGELINE_STUDY_URL_FILE: ${COMPOSE_PROFILES:+/secrets/services/study-url}
  volumes:
    - home:/var/lib/rangeline
    - service-secrets:/secrets/services:ro
    - ${DATA_FOLDER:-./data}:/data:ro

services:
  secrets:
    <<: *container
    build: {context: ., dockerfile: deploy/Dockerfile, target: serving}
    user: rangeline
    restart: "no"
    command: [python, -m, rangeline.deploy.secrets, /secrets]
    network_mode: none
    volumes:
      - service-secrets:/secrets/services
      - redis-secrets:/secrets/redis
      - grafana-secrets:/secrets/grafana
      - postgres-secrets:/secrets/postgres

  redis:
    <<: *container
    image: redis:8.10.2-alpine
    user: redis
    command: >-
      sh /etc/rangeline/start_redis.sh /data docker-entrypoint.sh
      redis-server /secrets/redis/password.conf --bind 0.0.0.0 --dir /data --loglevel warning
      --save "" --appendonly yes --appendfsync ${RANGELINE_REDIS_FSYNC:-always}
      --auto-aof-rewrite-min-size 256mb
      --maxmemory ${RANGELINE_REDIS_MEMORY_MIB:-2048}mb --maxmemory-policy noeviction
    volumes:
      - ./deploy/start_redis.sh:/etc/rangeline/start_redis.sh:ro
      - redis:/data
      - redis-secrets:/secrets/redis:ro
    depends_on: &after-secrets
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *healthcheck
      test: REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -h 127.0.0.1 ping | grep PONG
    stop_grace_period: 30s

  ingest:
    <<: *service
    command: [rangeline, serve, ingest]
    healthcheck: {<<: *healthcheck, test: [CMD, rangeline, status, ingest]}

  inference:
    <<: *service
    command: [rangeline, serve, inference]
    healthcheck: {<<: *healthcheck, test: [CMD, rangeline, status, inference]}

  jobs:
    <<: [*with-data, *service]
    command: [rangeline, serve, jobs]
    healthcheck: {<<: *healthcheck, test: [CMD, rangeline, status, jobs]}

  cost:
    <<: *service
    command: [rangeline, serve, cost]
    healthcheck: {<<: *healthcheck, test: [CMD, rangeline, status, cost]}

  worker:
    <<: [*with-data, *service]
    build: {context: ., dockerfile: deploy/Dockerfile, target: worker}
    command: [rangeline, worker]
    cpu_shares: 128 # of 1024: serving comes first
    depends_on:
      redis: {condition: service_healthy}
      postgres: {condition: service_healthy, required: false}
    healthcheck: {<<: *healthcheck, test: [CMD, rangeline, status, worker, --here]}

  proxy:
    <<: *container
    image: nginxinc/nginx-unprivileged:1.30.6-alpine
    user: nginx
    command: [nginx, -c, /etc/rangeline/nginx.conf, -e, stderr, -g, daemon off;]
    volumes:
      - ./deploy/nginx.conf:/etc/rangeline/nginx.conf:ro
    ports:
      - 127.0.0.1:${GRPC_PORTS:-50051-50054}:50051-50054
    depends_on:
      ingest: {condition: service_healthy}
      inference: {condition: service_started} # a model that cannot load is replaced through it
      jobs: {condition: service_healthy}
      cost: {condition: service_healthy}
    healthcheck: # `-Y off` ignores http_proxy, which Docker can set in every container
      <<: *healthcheck
      test: [CMD, wget, -Y, "off", -qO-, "http://127.0.0.1:8080"]

  prometheus:
    <<: *container
    image: prom/prometheus:v3.16.0
    user: nobody
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
      - --web.listen-address=0.0.0.0:9090
      - --log.level=warn
      - --log.format=json
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -Y, "off", -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *container
    image: grafana/grafana:13.3.1
    user: "472"
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pipeline.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_LOG_LEVEL: warn
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-secrets:/secrets/grafana:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    depends_on: *after-secrets
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -Y, "off", -qO-, "http://127.0.0.1:3000/api/health"]

  # Set COMPOSE_PROFILES=postgres in .env. `--profile` would start it without telling the workers.
  postgres:
    <<: *container
    profiles: [postgres]
    image: postgres:17.12-alpine
    user: postgres
    environment:
      POSTGRES_USER: studies
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-secrets:/secrets/postgres:ro
    depends_on: *after-secrets
    healthcheck: {<<: *healthcheck, test: [CMD, pg_isready, -h, 127.0.0.1, -U, studies]}

volumes:
  home:
  redis:
  prometheus:
  grafana:
  postgres:
  service-secrets:
  redis-secrets:
  grafana-secrets:
  postgres-secrets:
