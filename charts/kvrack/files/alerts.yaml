# Prometheus alert rules. KvrackDown expects the scrape job to be named kvrack.
groups:
  - name: kvrack
    rules:
      - alert: KvrackDown
        expr: up{job="kvrack"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its engines may have no cache."

      - alert: KvrackTierBypassed
        # A tier that fails again soon after each return counts too.
        expr: avg_over_time(kvrack_tier_state{state="bypassed"}[5m]) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} is failing. kvrack status has its errors."

      - alert: KvrackDamagedChunks
        expr: increase(kvrack_tier_damaged_chunks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records in tier {{ $labels.tier }} failed their checksum. Check its device."

      - alert: KvrackLosingWrites
        expr: |
          rate(kvrack_tier_dropped_writes_total[5m]) + rate(kvrack_tier_failed_writes_total[5m])
            > 0.1 * rate(kvrack_tier_written_chunks_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} loses over one write for every ten that it makes."

      - alert: KvrackSlowReads
        expr: histogram_quantile(0.99, rate(kvrack_tier_read_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One read in a hundred from tier {{ $labels.tier }} takes over a second."

      - alert: KvrackNoHits
        expr: |
          rate(kvrack_looked_up_tokens_total[15m]) > 0 and rate(kvrack_loaded_tokens_total[15m]) == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "No tokens are loaded. Either the engines have all that kvrack has, or their namespaces differ: see kvrack status."
