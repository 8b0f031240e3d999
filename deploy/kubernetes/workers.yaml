# Workers have no liveness probe: `captiond worker` restarts its own processes, and an outage of the
# database must not restart every pod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: model-worker}
spec:
  selector: {matchLabels: {app: captiond-model-worker}}
  template:
    metadata:
      labels: {app: captiond-model-worker}
    spec:
      containers:
        - name: captiond
          command: [captiond, worker, --role, model]
          resources:
            requests: {cpu: "2", memory: 1536Mi}
            limits: {cpu: "2", memory: 3Gi}  # the CPU limit sets the inference thread count
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: io-worker}
spec:
  selector: {matchLabels: {app: captiond-io-worker}}
  template:
    metadata:
      labels: {app: captiond-io-worker}
    spec:
      containers:
        - name: captiond
          command: [captiond, worker, --role, io]
          resources:
            requests: {cpu: 250m, memory: 384Mi}
            limits: {memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: beat}
spec:
  replicas: 1
  selector: {matchLabels: {app: captiond-beat}}
  template:
    metadata:
      labels: {app: captiond-beat}
    spec:
      containers:
        - name: captiond
          command: [captiond, beat]
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 256Mi}
