# Values of Envoy Gateway's own chart. Envoy Gateway deploys the rate limit service and sends it rules over xDS,
# so the image is all that must differ from a set-up with envoyproxy/ratelimit.
global:
  images:
    ratelimit:
      # That chart needs all three of REGISTRY/NAME:TAG.
      image: registry.example.com/weir:0.1.0

config:
  envoyGateway:
    provider:
      kubernetes:
        rateLimitDeployment:
          container:
            env:
              # Limits hold while Redis is down. Without this, calls fail, and Envoy lets their requests through.
              - { name: WEIR_ON_STORE_FAILURE, value: local }
              # A BackendTrafficPolicy cannot name an algorithm. Only fixed_window goes on with the old service's counts.
              # - { name: WEIR_DEFAULT_ALGORITHM, value: sliding_counter }
              # Opens the console, resets and overrides on port 6070. Create the Secret first.
              # - { name: WEIR_ADMIN_TOKEN, valueFrom: { secretKeyRef: { name: weir-admin, key: token } } }
    rateLimit:
      backend:
        type: Redis
        redis:
          url: redis.redis.svc.cluster.local:6379
