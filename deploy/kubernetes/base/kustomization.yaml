# deploy/kubernetes/up
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [master.yaml, clients.yaml, evaluator.yaml]
# With ReadWriteMany storage, add ../models, so that all pods share one download of the model.
components: [../settings]
replacements:
  - source: {kind: ConfigMap, name: zo-fed-options, fieldPath: data.ZO_FED_NUM_CLIENTS}
    targets:
      - select: {kind: Job, name: zo-fed-clients}
        fieldPaths: [spec.completions, spec.parallelism]
