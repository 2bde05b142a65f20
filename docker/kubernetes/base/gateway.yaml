apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      terminationGracePeriodSeconds: 330 # past preStop and the default drain_timeout_s
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: gateway}}
      containers:
        - name: gateway
          image: llm-vendor-gateway:0.1.0
          ports: [{name: http, containerPort: 8000}]
          envFrom: [{secretRef: {name: gateway}}]
          env: [{name: REDIS_URL, value: "redis://:$(VALKEY_PASSWORD)@valkey:6379"}]
          resources: # no CPU limit: throttling would stall every stream
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 2Gi}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          # SIGTERM closes the port at once, so first let the Service stop sending to it.
          lifecycle: {preStop: {sleep: {seconds: 10}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gateway}
            - {name: state, mountPath: /var/lib/gateway}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: gateway}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
# A queue means too few engines, so they scale on it. The gateway's own limit is its CPU.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: gateway}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}
---
# Several of vLLM's paths take no key, so only the gateway may reach an engine.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: behind-gateway}
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [vllm, valkey]}]}
  ingress: [{from: [{podSelector: {matchLabels: {app: gateway}}}]}]
