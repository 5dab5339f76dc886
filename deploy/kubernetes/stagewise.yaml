# Four stages of one GPU each, and a router. See docs/deploy.md for the images and the secret that this needs.
apiVersion: v1
kind: Service
metadata:
  name: stages
spec:
  clusterIP: None # A headless service: its DNS name gives the address of every pod.
  selector: { app: stagewise-stage }
  ports:
    - { name: grpc, port: 50051 }
    - { name: metrics, port: 50151 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stage
spec:
  serviceName: stages
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: stagewise-stage }
  template:
    metadata:
      labels: { app: stagewise-stage }
    spec:
      # With service links, a service named stagewise would set the variable STAGEWISE_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      # A stage that is told to stop serves on until the router has moved its layers to other pods.
      terminationGracePeriodSeconds: 120
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      containers:
        - name: stage
          image: stagewise-cuda
          env:
            - { name: STAGEWISE_METRICS_PORT, value: "50151" }
            # The router finds one stage in each pod, so keep this equal to the limit on nvidia.com/gpu below.
            - { name: STAGEWISE_TENSOR_PARALLEL_SIZE, value: "1" }
            - { name: STAGEWISE_ENABLE_EXPERT_PARALLEL, value: "false" }
          envFrom:
            - secretRef: { name: stagewise }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            # The image keeps weights, compiled kernels and the results of the kernel check here.
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
          # Kubernetes' own gRPC probe cannot send the token.
          startupProbe:
            exec: { command: [stagewise, health, stages] }
            timeoutSeconds: 20
            failureThreshold: 30
          livenessProbe:
            exec: { command: [stagewise, health, stages] }
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
      volumes:
        # NCCL needs 64 MiB for each rank, and a pod's default is 64 MiB in all. Only what is used takes memory.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: { app: stagewise-router }
  ports:
    - { name: http, port: 8000 }
    - { name: grpc, port: 50050 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 1
  strategy:
    type: Recreate # Stages refuse a second router.
  selector:
    matchLabels: { app: stagewise-router }
  template:
    metadata:
      labels: { app: stagewise-router }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      terminationGracePeriodSeconds: 40
      containers:
        - name: router
          image: stagewise-router
          env:
            - { name: STAGEWISE_MODEL, value: casperhansen/llama-3.3-70b-instruct-awq }
            - { name: STAGEWISE_STAGE, value: stages }
            - { name: STAGEWISE_MIN_STAGES, value: "4" } # Keep this equal to the StatefulSet's replicas.
            - { name: STAGEWISE_HOST, value: 0.0.0.0 }
            - { name: STAGEWISE_GRPC_PORT, value: "50050" }
            # envFrom brings the key too. Naming it here stops the pod from starting if the secret has none.
            - name: STAGEWISE_API_KEY
              valueFrom:
                secretKeyRef: { name: stagewise, key: STAGEWISE_API_KEY }
          envFrom:
            - secretRef: { name: stagewise }
          # Requests wait out a recovery, so the router stays in its service for as long as --recovery-timeout.
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
