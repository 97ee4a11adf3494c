# Limits on the HTTPRoute `shop`: 60 a minute for each API key, and 50 a second for each IPv4 address.
# It needs Envoy Gateway 1.6 or later. For an earlier one, add `type: Global` under `rateLimit`.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: shop-limits
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: HTTPRoute, name: shop }
  rateLimit:
    global:
      rules:
        - clientSelectors:
            - headers: [{ name: x-api-key, type: Distinct }]
          limit: { requests: 60, unit: Minute }
        - clientSelectors:
            - sourceCIDR: { value: 0.0.0.0/0, type: Distinct }
          limit: { requests: 50, unit: Second }
