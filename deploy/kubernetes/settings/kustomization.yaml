# What the federation and the simulation share: a volume, the options, and how a Job runs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [runs.yaml]
configMapGenerator:
  - name: zo-fed-options
    envs: [options.env]
images:
  - {name: zo-fed, newName: zo-fed, newTag: latest}
  - {name: zo-fed-master, newName: zo-fed-master, newTag: latest}
patches:
  - target: {kind: Job}
    path: job.yaml
