# Provide PostgreSQL, Redis and S3, and configure them in the Secret `captiond`. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: captiond
resources: [api.yaml, workers.yaml, autoscaling.yaml]
images:
  - {name: captiond, newName: registry.example.com/captiond, newTag: "0.1.0"}
patches:
  - {path: pod-defaults.yaml, target: {kind: Deployment}}
