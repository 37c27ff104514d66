# Alert rules for `deploykit serve`. Name this file under `rule_files` in Prometheus's configuration.
groups:
  - name: deploykit
    rules:
      - alert: DeploykitDrift
        # The server compares its last 500 answers with the bundle's, and has already allowed for chance.
        expr: deploykit_drift > 1
        labels: {severity: warning}
        annotations:
          summary: "The answers of {{ $labels.model }} differ in {{ $labels.of }} from those that it was measured on."
          description: "Look at recent inputs. If they are the new normal, run `deploykit verify DATA --save` on some."

      - alert: DeploykitDiffersFromFloat
        # Needs --audit. Twice the expected share and a point more, and never for fewer than 20 inputs.
        expr: |
          sum without (outcome) (increase(deploykit_audits_total{outcome="different"}[1d])) >= 20
          and
          sum without (outcome) (increase(deploykit_audits_total{outcome="different"}[1d]))
            / sum without (outcome) (increase(deploykit_audits_total{outcome!="dropped"}[1d]))
            > 2 * (1 - deploykit_expected_agreement) + 0.01
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} differs from float far more often than when it was measured."
          description: "Run `deploykit review` on recent inputs, to learn whether it is also less accurate."

      - alert: DeploykitAuditStarved
        expr: |
          sum without (outcome) (increase(deploykit_audits_total{outcome="dropped"}[1d]))
            > sum without (outcome) (increase(deploykit_audits_total{outcome!="dropped"}[1d])) + 20
        labels: {severity: info}
        annotations:
          summary: "Most audits of {{ $labels.model }} are dropped: the server is seldom idle, or the inputs are large."

      - alert: DeploykitUnreadableInputs
        expr: |
          sum without (outcome) (increase(deploykit_inputs_total{outcome="refused"}[15m]))
            > 0.05 * sum without (outcome) (increase(deploykit_inputs_total[15m])) + 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the inputs cannot be read."

      - alert: DeploykitFailingRequests
        expr: |
          sum without (route, status) (increase(deploykit_requests_total{status=~"5.."}[5m]))
            > 0.01 * sum without (route, status) (increase(deploykit_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests fail, or find the queue full."

      - alert: DeploykitLoadFailed
        expr: increase(deploykit_loads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A new version of {{ $labels.model }} did not load, so the old one still answers."
