# deploy/kubernetes/up
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [master.yaml, clients.yaml, evaluator.yaml]
components: [../settings]
replacements:
  - source: {kind: ConfigMap, name: zo-fed-options, fieldPath: data.ZO_FED_NUM_CLIENTS}
    targets:
      - select: {kind: Job, name: zo-fed-clients}
        fieldPaths: [spec.completions, spec.parallelism]
