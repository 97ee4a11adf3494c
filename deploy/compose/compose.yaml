# Envoy, weir and a Redis Cluster of three masters, with the rules in config/.
#
#   docker compose -f deploy/compose/compose.yaml up --build
#   curl -i -H 'x-api-key: alice' http://127.0.0.1:10000/
name: weir-demo

services:
  envoy:
    image: envoyproxy/envoy:v1.40.2
    volumes: ["./envoy.yaml:/etc/envoy/envoy.yaml:ro"]
    ports: ["127.0.0.1:10000:10000"]
    depends_on: [app, weir]

  app:
    image: nginx:stable-alpine

  weir:
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    entrypoint: [weir]
    command:
      - serve
      - --rules=/etc/weir/rules
      - --store=redis+cluster://redis-1:6379,redis-2:6379,redis-3:6379
      - --grpc-addr=0.0.0.0:8081
      - --http-addr=0.0.0.0:8080
      - --admin-addr=0.0.0.0:6070
      - --drain=0s
    # Passed on from the shell, if it is set there. The console needs it.
    environment: { WEIR_ADMIN_TOKEN: }
    read_only: true
    cap_drop: [ALL]
    volumes: ["../../config:/etc/weir/rules:ro"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:6070:6070"]
    depends_on:
      form-cluster: { condition: service_completed_successfully }

  redis-1: &redis
    image: redis:8
    command: [redis-server, --cluster-enabled, "yes", --cluster-require-full-coverage, "no", --save, ""]
    # Containers get new addresses, so a node must not remember its old peers.
    tmpfs: [/data]
    healthcheck: { test: [CMD, redis-cli, ping], interval: 1s, retries: 30 }
  redis-2: *redis
  redis-3: *redis

  form-cluster:
    image: redis:8
    command:
      - sh
      - -c
      - >-
        redis-cli -h redis-1 cluster info | grep -q cluster_slots_assigned:16384 ||
        redis-cli --cluster create redis-1:6379 redis-2:6379 redis-3:6379 --cluster-yes
    depends_on:
      redis-1: { condition: service_healthy }
      redis-2: { condition: service_healthy }
      redis-3: { condition: service_healthy }
