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

      # These three follow the judgement that the dashboard's headline, `status` and `doctor` show.
      - alert: MoonpostNotWorking
        expr: >
          max by (app, check) (moonpost_trouble) == 3
          or max by (app, check) (moonpost_trouble{check=~"roles|outbox|lost"}) == 2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: messages are held up ({{ $labels.check }})"
          description: Run `moonpost doctor`, which names the server, role or queue at fault.

      - alert: MoonpostNeedsAttention
        expr: max by (app, check) (moonpost_trouble{check!~"roles|outbox|lost"}) == 2
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: part of the app does not work ({{ $labels.check }})"
          description: Run `moonpost doctor`, which names the trouble and how to mend it.

      - alert: MoonpostWaitsForAnOperator
        expr: max by (app, check) (moonpost_trouble) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: something waits for a decision ({{ $labels.check }})"
          description: Replay or discard the failures, resume the paused consumer, or delete the old queue.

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

      # Overdue wakes, and waits for what the app no longer has, are troubles of the check "workflows" above.
      - alert: MoonpostManyUndone
        expr: max by (app, consumer) (increase(moonpost_workflows_ended_total{outcome="undone"}[15m])) > 100
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $value }} workflows of {{ $labels.consumer }} were undone in 15 minutes"
          description: Their events may have stopped coming. `moonpost status` shows how many wait for each.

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
