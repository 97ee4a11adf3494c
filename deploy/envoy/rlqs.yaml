# Envoy limiting requests by itself, from the share that weir assigns it. See docs/rlqs.md.
#
#   weir serve --rules config
#   envoy -c deploy/envoy/rlqs.yaml
#   curl -i -H 'x-api-key: alice' http://127.0.0.1:10000/
#
# weir, on 127.0.0.1:8081, hears every 5 s about the bucket {api_key: alice} in the domain "demo".
# A request without the header is not limited.
static_resources:
  listeners:
    - name: front
      address:
        socket_address: { address: 127.0.0.1, port_value: 10000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: front
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          direct_response: { status: 200, body: { inline_string: "hello\n" } } # Your application.
                http_filters:
                  - name: envoy.filters.http.rate_limit_quota
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.rate_limit_quota.v3.RateLimitQuotaFilterConfig
                      domain: demo
                      rlqs_server:
                        envoy_grpc: { cluster_name: ratelimit }
                      bucket_matchers:
                        on_no_match: # Every request.
                          action:
                            name: by_api_key
                            typed_config:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.rate_limit_quota.v3.RateLimitQuotaBucketSettings
                              bucket_id_builder:
                                bucket_id_builder:
                                  api_key:
                                    custom_value:
                                      name: api_key
                                      typed_config:
                                        "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                                        header_name: x-api-key
                              reporting_interval: 5s
                              # Until weir has answered a bucket's first report. The default allows everything.
                              no_assignment_behavior:
                                fallback_rate_limit: { blanket_rule: ALLOW_ALL }
                              # If weir stays away for longer than an assignment lasts.
                              expired_assignment_behavior:
                                expired_assignment_behavior_timeout: 86400s
                                fallback_rate_limit:
                                  token_bucket: { max_tokens: 10, tokens_per_fill: 10, fill_interval: 1s }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: ratelimit
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      load_assignment:
        cluster_name: ratelimit
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8081 }
