apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  selector: {matchLabels: {app: vllm}}
  progressDeadlineSeconds: 2400
  strategy: {rollingUpdate: {maxUnavailable: 0}} # so an update needs one spare GPU
  template:
    metadata: {labels: {app: vllm}}
    spec:
      terminationGracePeriodSeconds: 360
      automountServiceAccountToken: false
      enableServiceLinks: false # vLLM would take a Service's VLLM_* variables for its own
      containers:
        - name: vllm
          image: vllm
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --served-model-name=llama
            - --port=8000
            - --enable-prompt-tokens-details
            - --disable-uvicorn-access-log
            - --shutdown-timeout=300 # by default SIGTERM aborts running requests
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: huggingface, key: token, optional: true}}}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "4", memory: 32Gi}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          # A hung engine still answers this. vLLM 0.36 has /health_generate, which would have it restarted.
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          # Keep serving until the address has left DNS caches (30 s) and the gateways have looked again.
          lifecycle: {preStop: {sleep: {seconds: 45}}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /root/.cache}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: models, emptyDir: {}} # a shared volume here spares each new pod the download
---
# Headless: its name resolves to every ready pod, and the gateway makes a backend of each.
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: vllm}
spec:
  selector: {matchLabels: {app: vllm}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
# Needs ../monitoring. The larger of the two answers counts.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: vllm}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: gateway_queue_depth, selector: {matchLabels: {model: llama}}}
        target: {type: AverageValue, averageValue: "4"}
    # With enough engines the queue is empty, so alone it would take them away again.
    # Set this to about 70% of the concurrency at which one engine still meets your SLO.
    - type: External
      external:
        metric: {name: gateway_in_flight, selector: {matchLabels: {model: llama}}}
        target: {type: AverageValue, averageValue: "64"}
  behavior: # an engine takes minutes to start
    scaleUp: {stabilizationWindowSeconds: 60, policies: [{type: Pods, value: 2, periodSeconds: 300}]}
    scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}
