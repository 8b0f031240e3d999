# For KEDA. `threshold` is the target backlog per pod.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: model-worker}
spec:
  scaleTargetRef: {name: model-worker}
  minReplicaCount: 1  # POST /v1/captions needs a warm model
  maxReplicaCount: 16  # see docs/scaling.md before raising it
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (model) (captiond_backlog_items))
        threshold: "1200"  # about five minutes of inference
        ignoreNullValues: "false"  # keep the replica count if the query returns no data
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: io-worker}
spec:
  scaleTargetRef: {name: io-worker}
  minReplicaCount: 1  # an I/O worker also runs the sweep and sends webhooks
  maxReplicaCount: 2
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (model) (captiond_backlog_items))
        threshold: "20000"
        ignoreNullValues: "false"
