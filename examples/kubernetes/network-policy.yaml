# These pods reach only each other and the name server. Add your server's own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kv-cache
spec:
  podSelector:
    matchLabels: {app: kv-cache}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kv-cache}
      ports:
        - {protocol: TCP, port: 5600}
        - {protocol: TCP, port: 7000, endPort: 7007}
        - {protocol: UDP, port: 7000, endPort: 7007}  # only for SPRAY
  egress:
    - to:
        - podSelector:
            matchLabels: {app: kv-cache}
      ports:
        - {protocol: TCP, port: 5600}
        - {protocol: TCP, port: 7000, endPort: 7007}
        - {protocol: UDP, port: 7000, endPort: 7007}  # only for SPRAY
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
