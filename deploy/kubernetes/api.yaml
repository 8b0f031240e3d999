apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec:
  replicas: 2
  selector: {matchLabels: {app: captiond-api}}
  template:
    metadata:
      labels: {app: captiond-api}
    spec:
      initContainers:
        - name: migrate  # safe in several pods at once
          image: captiond
          command: [captiond, migrate]
          envFrom: [{secretRef: {name: captiond}}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: captiond
          command: [captiond, api, --host, 0.0.0.0]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 8}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 8
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1536Mi}
---
apiVersion: v1
kind: Service
metadata: {name: captiond}
spec:
  selector: {app: captiond-api}
  ports: [{name: http, port: 80, targetPort: http}]
