# yaml-language-server: $schema=../docs/tests.schema.json
# Run it with: weir test config/example.test.yaml
rules: example.yaml
domain: demo
tests:
  - name: five logins in fifteen minutes
    calls:
      - { at: 0s, descriptors: ["path=/login,user=a"], times: 5, expect: allowed }
      - { at: 1s, descriptors: ["path=/login,user=a"], expect: denied, retry_after: 899 }
      - { at: 1s, descriptors: ["path=/login,user=b"], expect: allowed, remaining: 4 }
      - { at: 16m, descriptors: ["path=/login,user=a"], expect: allowed }

  - name: an IPv6 client has one bucket, and our own network has none
    calls:
      - { descriptors: ["remote_address=2001:db8::1"], cost: 20, expect: allowed }
      - { descriptors: ["remote_address=[2001:db8::2]:443"], expect: denied }
      - { descriptors: ["remote_address=10.1.2.3"], times: 100, expect: allowed }
      - { at: 100ms, descriptors: ["remote_address=2001:db8::2"], expect: allowed }

  - name: a window ends on the minute
    start: 2024-02-29T23:59:58Z
    calls:
      - { descriptors: ["api_key=alice"], times: 2, expect: allowed }
      - { descriptors: ["api_key=alice"], expect: denied, retry_after: 2s }
      - { at: 2024-03-01T00:00Z, descriptors: ["api_key=alice"], expect: allowed }
