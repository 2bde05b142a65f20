apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../engine]
nameSuffix: -rocm
labels: [{pairs: {vendor: rocm}, includeSelectors: true}]
images: [{name: vllm, newName: vllm/vllm-openai-rocm, newTag: v0.32.0}]
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |-
      - {op: add, path: /spec/metrics/1/external/metric/selector/matchLabels/vendor, value: rocm}
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm}
      spec:
        template:
          spec:
            tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: vllm
                resources: {limits: {amd.com/gpu: 1}}
                env: [{name: VLLM_ROCM_USE_AITER, value: "1"}] # for the MI300 and MI350 series only
                securityContext:
                  capabilities: {add: [SYS_PTRACE]}
                  seccompProfile: {type: Unconfined}
