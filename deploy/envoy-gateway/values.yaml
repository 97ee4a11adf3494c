# Values of Envoy Gateway's own chart. Envoy Gateway deploys the rate limit service and sends it rules over xDS,
# so the image is all that differs from a set-up with envoyproxy/ratelimit.
global:
  images:
    ratelimit:
      # That chart needs all three of REGISTRY/NAME:TAG.
      image: registry.example.com/weir:0.1.0

config:
  envoyGateway:
    rateLimit:
      backend:
        type: Redis
        redis:
          url: redis.redis.svc.cluster.local:6379
