# Prometheus alert rules, for a scrape job named `warren`. Each control replica reports the whole
# cluster's gauges, so those take `max`. Counters are each replica's own, so those take `sum`.
groups:
  - name: warren
    rules:
      - alert: WarrenDown
        expr: max(up{job="warren"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Warren server answers.
          action: >-
            Read the server's log. If it is up, check that the scrape's admin key has not been
            deleted or expired. In a cluster, check PostgreSQL first: nodes freeze their sandboxes
            when their lease runs out.

      - alert: WarrenNodeLost
        expr: max(warren_nodes{state="lost"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A node has stopped answering.
          action: >-
            `warren node ls` names it. Its running sandboxes restart on other nodes from their last
            replicated checkpoints: `warren events --type sandbox.crashed` lists them. Bring the
            node back with its disk, which may hold the only copy of a recent checkpoint.

      - alert: WarrenRequestsFailing
        expr: >-
          sum(rate(warren_http_requests_total{status=~"500|503"}[5m]))
          > 0.05 * sum(rate(warren_http_requests_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail on the server's side.
          action: >-
            The log gives each request's error code. For `no_capacity`, add a node or pause
            sandboxes. For `storage_unavailable`, check the database and the object store.

      - alert: WarrenSandboxesCrashing
        expr: sum(increase(warren_events_total{type="sandbox.crashed"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: More than 5 sandboxes lost their VM in 15 minutes.
          action: >-
            `warren events --type sandbox.crashed` gives each one's reason. If they are of several
            projects, look in the host's kernel log for the out-of-memory killer or disk errors.

      - alert: WarrenStoreFilling
        expr: >-
          min(warren_store_free_bytes) < 5 * 2^30
          or min(predict_linear(warren_store_free_bytes[1h], 4 * 3600)) < 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The store has under 5 GiB free, or will be full within 4 hours.
          action: >-
            `warren project ls` shows who uses it, and `warren df --project NAME` what for. Run
            `warren prune` there, and give the project a storage quota. On a full disk,
            checkpoints and pauses fail.

      - alert: WarrenCheckpointDamaged
        expr: max(warren_store_damaged_layers) > 0
        labels: {severity: critical}
        annotations:
          summary: A checkpoint's file does not match its checksums.
          action: >-
            The log names the file. Check the disk's health, and restore from a backup what cannot
            be made again. Checkpoints that need the file refuse to launch.

      - alert: WarrenMemoryNearlyReserved
        expr: max(warren_memory_reserved_bytes) > 0.9 * max(warren_memory_capacity_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running sandboxes have reserved over 90% of the memory.
          action: >-
            Creates and resumes will soon be refused. `warren project ls` shows who holds it. Add
            a node, or give sandboxes an idle timeout.

      - alert: WarrenAdmissionBacklog
        expr: max by (queue) (warren_admission_waiting{queue!="standbys"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests have been waiting in the queue "{{ $labels.queue }}" for 10 minutes.
          action: >-
            The hosts have more work than they can take. Look for a saturated disk or CPU, then
            add a node or lower the busiest project's quotas.

      - alert: WarrenProjectStorageNearQuota
        expr: >-
          max by (project) (warren_project_storage_bytes)
          > 0.9 * max by (project) (warren_project_quota_storage_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The project {{ $labels.project }} has used over 90% of its storage quota.
          action: >-
            Tell its owners to run `warren df` and `warren prune`, or raise the quota. At the
            quota, its checkpoints are refused.

      - alert: WarrenWebhookFailing
        expr: max(warren_webhooks_failing) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A webhook's receiver has been failing for 30 minutes.
          action: >-
            `warren webhook ls --project NAME` says why. Mend the receiver, or delete the webhook.
            Its events wait until they expire.
