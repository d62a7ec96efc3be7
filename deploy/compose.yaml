# A Ray head, CPU workers and the API. With `--profile gpu`, a GPU worker too.
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32) HETERO_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
name: hetero

x-ray-token: &ray-token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret, which the Ray nodes share}

x-node: &node
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  entrypoint: [ray, start, --block]
  environment: *ray-token
  init: true
  restart: unless-stopped
  shm_size: 2gb  # Ray's object store lives in /dev/shm

x-after-head: &after-head
  head: {condition: service_healthy}

services:
  head:
    <<: *node
    command: [--head, --num-cpus=0, --dashboard-host=0.0.0.0, --object-store-memory=1500000000]
    ports: ["127.0.0.1:8265:8265"]  # for `ray job submit`
    volumes: ["checkpoints:/var/lib/hetero"]  # a job's command runs here
    healthcheck:
      test: [CMD, ray, health-check, "--address=head:6379"]
      interval: 10s
      timeout: 15s
      start_period: 60s

  worker:
    <<: *node
    command: ["--address=head:6379", --object-store-memory=1500000000]
    depends_on: *after-head

  gpu-worker:
    <<: *node
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    command: ["--address=head:6379", --object-store-memory=1500000000]
    depends_on: *after-head
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  api:
    <<: *node
    # A caller must be on a Ray node. This one offers nothing, so no worker is placed on it.
    entrypoint: [sh, -c]
    command:
      - >-
        ray start --address=head:6379 --num-cpus=0 --num-gpus=0 --object-store-memory=1500000000 &&
        exec hetero serve --address head:6379 --host 0.0.0.0 --state-dir /var/lib/hetero
    environment:
      <<: *ray-token
      HETERO_TOKEN: ${HETERO_TOKEN:?set it to a random secret, which clients of the API send}
      HETERO_ALLOW_FOLDER: /checkpoints  # so that a spec may name the weights that a job has trained
      HETERO_WAIT_FOR_NODES: 30  # the workers start at the same time
    depends_on: *after-head
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["state:/var/lib/hetero", "checkpoints:/checkpoints:ro"]
    stop_grace_period: 90s  # a request in hand may take its whole deadline
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/readyz?any=true"]
      interval: 10s
      start_period: 120s

volumes:
  checkpoints:
  state:
