# `make env`, then `docker compose up --detach --build`. See docs/deploy.md.
name: captiond

x-captiond: &captiond
  build: {context: ., dockerfile: deploy/Dockerfile}
  user: "${PUID:?run make env}:${PGID:?run make env}"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s  # a model worker finishes its batch
  # The admin key and other settings. With ${…} interpolation, a client key in the shell would override it.
  env_file: [{path: .env, required: false}]
  environment:
    CAPTIOND_DATABASE_URL: postgresql://captiond:${POSTGRES_PASSWORD:?run make env}@postgres:5432/captiond
    CAPTIOND_BROKER_URL: redis://:${REDIS_PASSWORD:?run make env}@redis:6379/0
    CAPTIOND_STORAGE_URL: s3://captiond
    CAPTIOND_HOME: /data
    CAPTIOND_CACHE_DIR: /cache/captiond
    CAPTIOND_PORT: "8000"
    CAPTIOND_FOLDER_ROOTS: ${CAPTIOND_FOLDER_ROOTS:-/photos}
    AWS_ENDPOINT_URL: http://seaweedfs:8333
    AWS_ACCESS_KEY_ID: captiond
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make env}
    AWS_DEFAULT_REGION: us-east-1
  volumes:
    - home:/data
    - models:/cache
    - ${PHOTOS:-./photos}:/photos:ro
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-health: &health {interval: 10s, timeout: 10s, retries: 3, start_period: 2m}
# `captiond doctor` takes a second of CPU time, so it runs less often.
x-doctor: &doctor {interval: 1m, timeout: 20s, retries: 3, start_period: 2m}

services:
  migrate:
    <<: *captiond
    command: [captiond, migrate, --create-bucket]
    restart: on-failure:5
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}

  api:
    <<: *captiond
    command: [captiond, api, --host, 0.0.0.0]
    ports: ["127.0.0.1:${CAPTIOND_PORT:-8000}:8000"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as request; request.urlopen('http://127.0.0.1:8000/readyz')"]

  io-worker:
    <<: *captiond
    command: [captiond, worker, --role, io]
    healthcheck: {<<: *doctor, test: [CMD, captiond, doctor, --only, io]}

  model-worker: &model-worker
    <<: *captiond
    command: [captiond, worker, --role, model]
    healthcheck: {<<: *doctor, test: [CMD, captiond, doctor, --only, model]}

  gpu-worker:
    <<: *model-worker
    profiles: [gpu]
    build: {context: ., dockerfile: deploy/Dockerfile.cuda}
    command: [captiond, worker, --role, model, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  beat:
    <<: *captiond
    command: [captiond, beat]
    healthcheck: {<<: *doctor, test: [CMD, captiond, doctor, --only, beat]}

  postgres:
    image: postgres:17
    command: [postgres, -c, listen_addresses=0.0.0.0, -c, max_connections=200]
    environment:
      POSTGRES_USER: captiond
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
      PGDATA: /var/lib/postgresql/data
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256m
    restart: unless-stopped
    # Check over TCP: during initialization, PostgreSQL listens only on its Unix socket.
    healthcheck: {<<: *health, test: [CMD, pg_isready, --host, 127.0.0.1, --username, captiond]}

  redis:
    image: redis:7
    command: [redis-server, --bind, 0.0.0.0, --dir, /data, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck: {<<: *health, test: [CMD, redis-cli, -e, -h, 127.0.0.1, ping]}

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The master, volume and filer ports have no authentication, so they bind to loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: captiond
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
    volumes: ["objects:/data"]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck: {<<: *health, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]}

volumes:
  home:
  models:
  objects:
  postgres:
  redis:
