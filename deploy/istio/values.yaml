# Values of weir's chart that go with envoyfilter.yaml.
rules: |
  domain: ingress
  descriptors:
    - key: remote_address
      ip_prefix: { v4: 32, v6: 64 }
      rate_limit: { algorithm: token_bucket, unit: second, requests_per_unit: 50, burst: 100 }
    - key: api_key
      rate_limit: { algorithm: sliding_counter, unit: minute, requests_per_unit: 60 }

# API keys are secrets, so the store gets their digests.
extraArgs: [--hash-values]

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: istio-system }
      podSelector:
        matchLabels: { istio: ingressgateway }
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: istio-system }
