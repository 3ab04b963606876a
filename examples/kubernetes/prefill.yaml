apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: kv-cache, role: prefill}
  template:
    metadata:
      labels: {app: kv-cache, role: prefill}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: prefill
          image: registry.example.com/your-server  # with kvferry, the model and a command
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: metadata, containerPort: 5600}  # where the server hands out its metadata
          env:
            - {name: KVFERRY_REPLACE_NIXL, value: "1"}
            - {name: KVFERRY_PORT_RANGE, value: 7000-7031}  # eight ranks, even with SPRAY
            - {name: KVFERRY_FETCH_TIMEOUT_MS, value: "600000"}
            - name: KVFERRY_SECRET
              valueFrom:
                secretKeyRef: {name: kvferry, key: secret}
            # The rest is for vLLM and PyTorch. kvferry writes nowhere, and needs no user name.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST  # localhost by default
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: USER, value: server}
            - {name: HOME, value: /tmp}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  clusterIP: None
  selector: {app: kv-cache, role: prefill}
  ports:
    - {name: metadata, port: 5600}
