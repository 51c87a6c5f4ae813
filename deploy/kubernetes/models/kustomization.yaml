# One lasting model cache for the clients and the evaluator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Job, name: zo-fed-clients|zo-fed-evaluator}
    path: job.yaml
