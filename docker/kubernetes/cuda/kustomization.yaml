apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../engine]
nameSuffix: -cuda
labels: [{pairs: {vendor: cuda}, includeSelectors: true}]
images: [{name: vllm, newName: vllm/vllm-openai, newTag: v0.32.0}]
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |-
      - {op: add, path: /spec/metrics/1/external/metric/selector/matchLabels/vendor, value: cuda}
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: vllm
                resources: {limits: {nvidia.com/gpu: 1}}
