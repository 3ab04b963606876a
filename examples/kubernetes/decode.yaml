apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: kv-cache, role: decode}
  template:
    metadata:
      labels: {app: kv-cache, role: decode}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: decode
          image: registry.example.com/your-server  # with kvferry installed
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - {name: KVFERRY_REPLACE_NIXL, value: "1"}
            - {name: KVFERRY_PORT_RANGE, value: 7000-7007}  # a port for each of eight ranks
            - {name: KVFERRY_FETCH_TIMEOUT_MS, value: "600000"}
            - name: KVFERRY_SECRET
              valueFrom:
                secretKeyRef: {name: kvferry, key: secret}
