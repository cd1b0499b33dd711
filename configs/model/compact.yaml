name: compact
