# Prometheus alert rules for a Moonpost app. They take the scrape job to be named "moonpost".
# Every worker reports the same figures for the whole app, hence `max by`.
groups:
  - name: moonpost
    rules:
      - alert: MoonpostWorkerDown
        expr: up{job="moonpost"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.instance }} does not answer"
          description: Other workers take its messages. Read its log, and start it again.

      - alert: MoonpostServerAway
        expr: moonpost_connection_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.instance }} has lost its {{ $labels.link }} connection"
          description: Messages wait; only mail and plain SQL calls spend attempts. `moonpost doctor` says what is wrong.

      - alert: MoonpostPublisherBlocked
        expr: max by (app) (moonpost_publisher_blocked) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: a RabbitMQ alarm blocks publishing"
          description: Sends pile up in the outbox. Free memory or disk on the broker.

      - alert: MoonpostOutboxStuck
        expr: max by (app) (moonpost_outbox_age_seconds) > 120
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: the outbox has waited for {{ $value | humanizeDuration }}"
          description: See that RabbitMQ is up, and that some worker runs the scanner role.

      - alert: MoonpostConsumerHasNoWorker
        expr: max by (app, consumer) (moonpost_consumer_workers) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: no worker runs {{ $labels.consumer }}"
          description: Its messages wait in the queue. Start a worker with the consumer role.

      - alert: MoonpostConsumerHeldBack
        expr: max by (app, consumer, reason) (moonpost_consumer_waiting{reason!="rate"}) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.consumer }} is held back ({{ $labels.reason }})"
          description: Resume it if it is paused. If its breaker is open, mend what its handler calls.

      - alert: MoonpostBacklogGrowing
        expr: >
          max by (app, consumer) (moonpost_queue_depth{state="ready"}) > 1000
          and max by (app, consumer) (deriv(moonpost_queue_depth{state="ready"}[10m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $value }} messages wait for {{ $labels.consumer }}"
          description: Look at the handler's time, then raise its concurrency or add workers.

      - alert: MoonpostAttemptsFailing
        expr: >
          sum by (app, consumer) (rate(moonpost_messages_total{outcome=~"retried|failed"}[5m]))
          / sum by (app, consumer) (rate(moonpost_messages_total[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $value | humanizePercentage }} of {{ $labels.consumer }}'s attempts fail"
          description: The log has each error. Pausing the consumer saves its messages' attempts.

      - alert: MoonpostUnresolvedFailures
        expr: max by (app) (moonpost_failures_unresolved{status="failed"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $value }} failures wait for a decision"
          description: Find the cause in the dashboard, mend it, and replay the group.

      - alert: MoonpostRetriesLost
        expr: max by (app, consumer) (moonpost_retries_lost) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: {{ $value }} retries of {{ $labels.consumer }} never came back"
          description: The log has their ids. Send them again, and find what purged or dropped them.

      - alert: MoonpostFailuresNotStored
        expr: max by (app) (moonpost_failed_queue_depth) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: failures wait in the failed queue"
          description: They are safe, but the dashboard cannot show them. Start a worker with the failed role.

      - alert: MoonpostLoopLag
        expr: moonpost_loop_lag_seconds > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: the loop of {{ $labels.instance }} runs {{ $value | humanizeDuration }} late"
          description: A handler holds the CPU, or the machine is overloaded.

      - alert: MoonpostKeysWait
        expr: max by (app, consumer) (moonpost_held_keys + moonpost_consumer_full) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: a failure holds a key of {{ $labels.consumer }}, or it has reached max_parked"
          description: See `moonpost keys list`. Replay or discard the failure, or release the key.
