# Try it with: weir check demo api_key=alice
domain: demo
descriptors:
  # Each API key has its own count.
  - key: api_key
    rate_limit:
      unit: minute
      requests_per_unit: 2

  # An exact value wins over the bare key. All the limits of a list must admit a request.
  - key: api_key
    value: gold
    rate_limits:
      - { unit: second, requests_per_unit: 20 }
      - { unit: month, requests_per_unit: 100000, align: calendar }

  # Each address, or IPv6 /64, may burst to 20 and then gets 10 a second.
  - key: remote_address
    ip_prefix: { v4: 32, v6: 64 }
    rate_limit:
      algorithm: token_bucket
      unit: second
      requests_per_unit: 10
      burst: 20

  - key: remote_address
    cidr: 10.0.0.0/8
    rate_limit:
      unlimited: true

  # Two entries: at most 5 logins for each user in any 15 minutes.
  - key: path
    value: /login
    descriptors:
      - key: user
        rate_limit:
          algorithm: sliding_log
          unit: minute
          unit_multiplier: 15
          requests_per_unit: 5
