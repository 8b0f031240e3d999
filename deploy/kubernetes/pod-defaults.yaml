# Merged into each Deployment.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      # Otherwise the Service would add CAPTIOND_PORT=tcp://… and other variables that captiond rejects.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40  # a model worker finishes its batch
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: captiond
          image: captiond
          envFrom: [{secretRef: {name: captiond}}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, subPath: data, mountPath: /data}
            - {name: scratch, subPath: cache, mountPath: /cache}
            - {name: scratch, subPath: tmp, mountPath: /tmp}
      volumes: [{name: scratch, emptyDir: {}}]
