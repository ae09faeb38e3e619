"""Configurations that several tests use."""

# Queue b takes its two CPUs back at once.
PREEMPTING = """
partitions:
  - queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: default}
          - {name: b, properties: {preemption.delay: 100ms}, resources: {guaranteed: {vcore: 2}}}
"""

LIMITED = """
partitions:
  - queues:
      - name: root
        submitacl: "*"
        adminacl: " operators"
        queues:
          - name: default
            properties: {timelimit.default: 1h, timelimit.max: 2h, gpu.default.cpus: 3, gpu.default.memory: 1Gi}
          - {name: short, properties: {timelimit.max: 10m}, resources: {max: {vcore: 1}}}
"""
