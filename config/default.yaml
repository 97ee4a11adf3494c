# Each client may call each endpoint 100 times a minute.
domain: default
descriptors:
  - key: client_id
    descriptors:
      - key: endpoint
        rate_limit:
          unit: minute
          requests_per_unit: 100
